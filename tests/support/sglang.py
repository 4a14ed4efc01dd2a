"""Helpers for the tests of SGLang. They import it only when called."""

import pkgutil
from importlib.util import find_spec

import pytest

from cluster.config.file import load_config
from cluster.driver.experiment import prepare
from cluster.runtime.sim.runtime import simulate
from cluster.search.scenarios import scenario
from cluster.subjects.sglang.simulator import import_sglang

needs_sglang = pytest.mark.skipif(
    find_spec("sglang") is None,
    reason="SGLang is not installed; `.ci/sglang-env` makes an environment with it",
)

SCHEDULER = "managers.scheduler:Scheduler"
_SMALL = (
    "engine={block_size: 4, blocks: 32}",
    "workload={synthetic: {requests: 4, prompt_tokens: 18, output_tokens: 4}, passes: 2}",
)


def run(*overrides):
    """Four requests, twice."""
    experiment = prepare(load_config("sglang", [*_SMALL, *overrides]))
    return simulate(experiment.config, experiment.layout, experiment.items)


def scenarios(count, *overrides):
    base = prepare(load_config("sglang", overrides)).config
    return (scenario(base, number) for number in range(count))


def sglang_class(path):
    import_sglang(False)
    return pkgutil.resolve_name(f"sglang.srt.{path}")
