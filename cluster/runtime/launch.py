"""Runs a prepared experiment in the runtime that its config names."""

from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from cluster.driver.experiment import Experiment
from cluster.interrupts import Interrupts
from cluster.protocol.results import CutShort, Progress, RunResult, Violation
from cluster.runtime.fatal import patience_s
from cluster.runtime.isolation.child import Child, Watcher, watch
from cluster.runtime.isolation.foreign import runs_foreign_code
from cluster.runtime.isolation.leftovers import Leftovers
from cluster.runtime.observer import Observer


def launch(
    experiment: Experiment,
    address: str | None = None,
    on_progress: Progress | None = None,
    on_violations: Callable[[Sequence[Violation]], None] | None = None,
    keep_files_in: Path | None = None,
) -> RunResult:
    """`on_violations` gets all of them so far, whenever there are more. The files that code under test
    creates in a simulated run are moved to `keep_files_in`, where no later run will come upon them."""
    observer = Observer(on_progress, on_violations)
    if not runs_foreign_code(experiment.config):
        return _run(experiment, address, observer)
    if not keep_files_in or experiment.config.runtime != "sim":
        return _run_in_child(experiment, address, observer, None)
    leftovers = Leftovers()
    try:
        result = _run_in_child(experiment, address, observer, leftovers)
    finally:
        moved = leftovers.clear(keep_files_in)
    if moved:
        others = f" and {len(moved) - 1:,} more" if moved[1:] else ""
        result.notices.append(f"the code under test created {moved[0]}{others}, now under {keep_files_in}")
    return result


def _run(experiment: Experiment, address: str | None, observer: Observer) -> RunResult:
    # Imported here, so that a simulated run loads neither torch nor Ray.
    if experiment.config.runtime == "sim":
        from cluster.runtime.sim.runtime import simulate

        return simulate(experiment.config, experiment.layout, experiment.items, observer)
    from cluster.runtime.live.runtime import run_live

    return run_live(experiment, address, observer)


def _run_in_child(
    experiment: Experiment, address: str | None, observer: Observer, leftovers: Leftovers | None
) -> RunResult:
    so_far = RunResult.empty("violation")

    def work(watcher: Watcher) -> tuple[RunResult, bool]:
        if leftovers:
            leftovers.track()
        relay = Observer(watcher.tell, watcher.tell, watcher.pulse, watcher.rest)
        try:
            return _run(experiment, address, relay), False
        except CutShort as error:
            return error.result, True

    def hear(*news: Any) -> None:
        match news:
            case (done, total):
                observer.progress(done, total)
            case (violations,):
                so_far.violations = violations
                observer.violations(violations)

    patience = patience_s(experiment.config, experiment.items)
    try:
        with Interrupts() as interrupts, closing(Child(work, patience, hear)) as child:
            interrupts.divert_next(child.interrupt)  # so that it hands over its results so far
            with interrupts.allowed():
                while not child.done:
                    watch([child])
        outcome = child.result()
    except KeyboardInterrupt:
        so_far.stopped = "interrupted"
        return so_far
    if isinstance(outcome, Violation):
        so_far.violations.append(outcome)
        return so_far
    result, is_cut_short = outcome
    if is_cut_short:
        raise CutShort(result)
    return result
