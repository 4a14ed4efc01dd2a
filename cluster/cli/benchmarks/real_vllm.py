"""The speed of vLLM's real worker: in steps beside Triton's interpreter, and in scenarios."""

from collections.abc import Callable
from functools import partial
from unittest.mock import patch

from cluster.cli.benchmarks.rounds import interleave, per_second, print_ratios
from cluster.cli.benchmarks.simulator import steps_per_second
from cluster.config.file import load_config, with_values
from cluster.driver.experiment import Experiment, prepare
from cluster.protocol.config import Config
from cluster.protocol.results import Progress
from cluster.search.scenarios import scenario
from cluster.search.trial import try_scenario

_PEER = "Triton's interpreter alone"


def measure(count: int, repeats: int, on_progress: Progress) -> None:
    """Steps are of 8 requests, with checks on, and building the engine is not timed. Scenarios include it."""
    base = load_config("vllm")
    synthetic = {"requests": 8, "prompt_tokens": 64, "output_tokens": 32}
    experiment = prepare(with_values(base, {"workers": {"colocated": 1}, "workload.synthetic": synthetic}))
    steps: dict[str, Callable[[], float]] = {
        "kvrig's kernels": partial(steps_per_second, experiment),
        _PEER: partial(_interpreted, experiment),
    }
    for warm_up in steps.values():  # each reads a kernel's source when it first runs it
        warm_up()
    print_ratios("real vLLM worker", "steps/s", interleave(steps, repeats, on_progress), _PEER)
    search = per_second(partial(_try_all, [scenario(base, number) for number in range(count)]))
    print_ratios("hunt vllm", "scenarios/s", interleave({"1 process": search}, repeats, on_progress))


def _interpreted(experiment: Experiment) -> float:
    with patch("cluster.subjects.vllm.model.fast_kernels.FAST_KERNELS", set()):
        return steps_per_second(experiment)


def _try_all(scenarios: list[Config]) -> int:
    return sum(not try_scenario(config).refusal for config in scenarios)
