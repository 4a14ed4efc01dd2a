"""Helpers for the tests of vLLM. They import vLLM only when called."""

import importlib
from importlib.util import find_spec

import pytest

from cluster.config.file import load_config, shipped_configs
from cluster.driver.experiment import prepare
from cluster.runtime.sim.runtime import simulate
from cluster.search.edits import with_engine
from cluster.search.scenarios import scenario
from cluster.search.trial import run_scenario
from cluster.subjects.vllm.simulator import import_for_simulator

needs_vllm = pytest.mark.skipif(
    find_spec("vllm") is None, reason="vLLM is not installed; `.ci/vllm-env` makes an environment with it"
)

SCHEDULER = "v1.core.sched.scheduler:Scheduler"
CACHE = "v1.core.kv_cache_manager:KVCacheManager"
REPROS = {
    name: load_config(name).fails for name, path in shipped_configs().items() if path.parent.name == "vllm"
}


def release():
    """35 for vLLM 0.35.0."""
    return int(import_for_simulator(False).split(".")[1])


def run(name, *overrides):
    experiment = prepare(load_config(name, overrides))
    return simulate(experiment.config, experiment.layout, experiment.items)


def scenarios(count, name="vllm", *overrides):
    base = prepare(load_config(name, overrides)).config
    return (_harmless(scenario(base, number)) for number in range(count))


def _harmless(config):
    """Before 0.35, a session that outgrows the context makes a kernel write past a tensor of this process."""
    overruns = release() < 35 and any(request.pieces for request in config.workload.requests or ())
    return with_engine(config, max_context=None) if overruns else config


def one_choice_each(config):
    """vLLM hands off wrongly where a call has more."""
    return all(request.n == 1 and not request.prompts for request in config.workload.requests)


def first_violation(config):
    return next(iter(run_scenario(config).violations), None)


def vllm_class(path):
    import_for_simulator(False)
    module, name = path.split(":")
    return getattr(importlib.import_module(f"vllm.{module}"), name)


def wrap(patch, owner, method, wrapper):
    """Makes vLLM call `wrapper(original, self, ...)` in place of one of its methods."""
    kind = vllm_class(owner)
    original = getattr(kind, method)
    patch.setattr(kind, method, lambda *arguments, **options: wrapper(original, *arguments, **options))
