"""The simulator's speed: in steps beside vLLM's scheduler, in scenarios, and as the cluster grows."""

import gc
import importlib.util
from collections.abc import Callable
from functools import partial

from msgspec.structs import replace

from cluster.cli.benchmarks.rounds import interleave, per_second, print_ratios
from cluster.config.file import load_config
from cluster.driver.experiment import Experiment, prepare
from cluster.protocol.config import Config, Engine, Workers
from cluster.protocol.errors import RunError, raise_if_stopped
from cluster.protocol.results import Progress, RunResult
from cluster.protocol.workload import Synthetic, Workload
from cluster.report.terminal import say
from cluster.runtime.launch import launch
from cluster.runtime.sim.runtime import Simulation
from cluster.search.hunt import hunt

_VLLM = "vLLM's scheduler alone"
_TOKENS = 256  # of each prompt and each output in `steps`
_RATE_PER_PAIR = 10


def steps(repeats: int, on_progress: Progress) -> None:
    """kvrig's figure is for the whole simulator: driver, scheduler and lanes. Neither side's
    construction is timed."""
    for running in 32, 256:
        synthetic = Synthetic(requests=running, prompt_tokens=_TOKENS, output_tokens=_TOKENS)
        config = Config(
            runtime="sim",
            model="tiny-dense",
            workers=Workers(colocated=1),
            engine=Engine(
                blocks=running * _TOKENS // 4, max_seqs=running, max_batched_tokens=running * _TOKENS
            ),
            workload=Workload(synthetic=synthetic),
        )
        contestants: dict[str, Callable[[], float]] = {
            f"kvrig, {name}": partial(steps_per_second, prepare(replace(config, checks=checks)))
            for name, checks in (("checks on", True), ("no checks or tags", False))
        }
        if peer := _VLLM if importlib.util.find_spec("vllm") else None:
            contestants[_VLLM] = _vllm_steps(config)
        gc.freeze()  # as vLLM's engine does: one collection over its imports would outlast a whole round
        print_ratios(f"{running} running", "steps/s", interleave(contestants, repeats, on_progress), peer)
    gc.unfreeze()  # or Triton would list its objects as leaked, at exit
    if not peer:
        say("The peer is not installed: run this in a vLLM environment (docs/vllm.md) to compare.")


def scenarios(count: int, jobs: int, repeats: int, on_progress: Progress) -> None:
    base = load_config("everything")
    contestants = {
        f"{processes} process{'es' * (processes > 1)}": per_second(
            partial(_scenarios, base, count, processes)
        )
        for processes in (1, jobs)
    }
    print_ratios("hunt everything", "scenarios/s", interleave(contestants, repeats, on_progress), "1 process")


def scale(requests: int, repeats: int, on_progress: Progress) -> None:
    """The same requests, at a rate that loads each worker alike."""
    contestants = {}
    for pairs in 1, 64:
        synthetic = Synthetic(requests=requests, rate=_RATE_PER_PAIR * pairs)
        config = Config(runtime="sim", model="tiny-dense", workers=Workers(prefill=pairs, decode=pairs))
        experiment = prepare(replace(config, workload=Workload(synthetic=synthetic)))
        contestants[f"{pairs} and {pairs}"] = partial(_ms_per_request, experiment)
    print_ratios(
        "prefill and decode", "ms per request", interleave(contestants, repeats, on_progress), "1 and 1"
    )


def checked_run(experiment: Experiment) -> RunResult:
    return raise_unless_clean(launch(experiment))


def raise_unless_clean(result: RunResult) -> RunResult:
    if result.violations:
        raise RunError(f"the measured run went wrong: {result.violations[0].message}")
    raise_if_stopped(result.stopped)
    return result


def steps_per_second(experiment: Experiment) -> float:
    simulation = Simulation(experiment.config, experiment.layout, experiment.items)
    simulation.start()
    return per_second(lambda: raise_unless_clean(simulation.run()).counters["steps"])()


def _ms_per_request(experiment: Experiment) -> float:
    return 1000 / per_second(lambda: len(checked_run(experiment).records))()


def _scenarios(base: Config, count: int, jobs: int) -> int:
    found = hunt(base, count, jobs=jobs)
    raise_if_stopped(found.stopped)
    return found.scenarios


def _vllm_steps(config: Config) -> Callable[[], float]:
    """Its synchronous scheduler, with its own block hashing."""
    experiment = prepare(replace(config, subject="vllm", engine=replace(config.engine, steps_in_flight=1)))
    from cluster.subjects.vllm.bare_scheduler import bare_steps_per_second  # `prepare` has set vLLM up

    return partial(bare_steps_per_second, experiment.config, experiment.layout, experiment.items)
