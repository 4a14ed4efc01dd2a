"""Runs the trials that a sweep still lacks, and writes its comparison."""

import time
from collections import defaultdict
from collections.abc import Callable, Generator, Sequence
from contextlib import closing, suppress
from pathlib import Path

from msgspec.structs import replace

from cluster.experiments.sweep.fewest_gpus import GpuPlanner
from cluster.experiments.sweep.grid import GridPoint, expand
from cluster.experiments.sweep.journal import Journal
from cluster.experiments.sweep.one_trial import SweepTrial, Task, run_trial
from cluster.experiments.sweep.summary import repro_name, summarize_sweep
from cluster.interrupts import Interrupts
from cluster.protocol.config import Config
from cluster.protocol.errors import InputError
from cluster.protocol.results import Progress
from cluster.report.comparison import comparison_csv
from cluster.report.folder import (
    STILL_RUNNING,
    leave_unfinished,
    save_violations,
    write_file,
    write_report,
    write_summary,
)
from cluster.report.page import read_summary
from cluster.report.summary import Summary
from cluster.runtime.processes import map_in_processes


class _Measurer:
    """Numbers points as they come, and runs those of their trials that the journal lacks."""

    def __init__(
        self,
        journal: Journal,
        repeats: int,
        jobs: int,
        address: str | None,
        on_progress: Progress | None,
        on_violation: Callable[[SweepTrial], None],
    ) -> None:
        self.points: list[GridPoint] = []
        self._journal, self._repeats, self._on_progress = journal, repeats, on_progress
        self._jobs, self._address, self._on_violation = jobs, address, on_violation

    def measure(self, points: Sequence[GridPoint]) -> list[list[SweepTrial]]:
        journal, first = self._journal, len(self.points)
        self.points += points
        done = {(trial.point, trial.repeat) for trial in journal.trials}
        # Repeat by repeat, so that an interrupted sweep has something to show at every point.
        tasks = [
            Task(index, repeat, replace(point.config, seed=(point.config.seed + repeat) % (1 << 63)))
            for repeat in range(self._repeats)
            for index, point in enumerate(points, first)
            if (index, repeat) not in done
        ]
        with closing(_trials(tasks, self._jobs, self._address)) as trials:
            for trial in trials if tasks else ():
                journal.add(trial)
                if trial.violations:
                    self._on_violation(trial)
                if self._on_progress:
                    self._on_progress(len(journal.trials), len(done) + len(tasks))
        by_point = defaultdict(list)
        for trial in journal.trials:
            by_point[trial.point].append(trial)
        return [by_point[index] for index in range(first, len(self.points))]


def run_sweep(
    config: Config, name: str, out: Path | None, jobs: int, address: str | None, on_progress: Progress | None
) -> tuple[Path, Summary]:
    grid = expand(config)
    planner = GpuPlanner(grid) if config.fewest_gpus else None
    started = time.monotonic()
    with closing(Journal(out, name, config, grid)) as journal:
        if read_summary(journal.folder)["complete"]:
            raise InputError(f"{journal.folder} already holds this whole sweep; give --out a new folder")

        def save(trial: SweepTrial) -> None:
            so_far = summarize_sweep(config, grid, measurer.points, journal.trials, STILL_RUNNING)
            save_violations(journal.folder, so_far["violations"])
            with suppress(OSError):  # `_write` tries again
                write_file(journal.folder / repro_name(trial), trial.repro or "")

        measurer = _Measurer(journal, config.repeats, jobs, address, on_progress, save)
        stopped = failure = None
        try:
            if planner:
                planner.run(measurer.measure)
            else:
                measurer.measure(grid)
        except KeyboardInterrupt:
            stopped = "interrupted"
        except Exception as error:
            stopped, failure = str(error) or repr(error), error
        with Interrupts():
            questions = planner.questions if planner else ()
            summary = summarize_sweep(config, grid, measurer.points, journal.trials, stopped, questions)
            summary["wall_s"] = round(time.monotonic() - started, 3)
            if stopped:
                summary["notices"].insert(
                    0, f"the same command with --out {journal.folder} resumes this sweep"
                )
            summary["notices"] += planner.notices if planner else []
            try:
                _write(journal, summary)
            except OSError as error:
                leave_unfinished(journal.folder, summary, error)
    if failure and not summary["violations"]:  # they stand, whatever went wrong afterwards
        raise failure
    return journal.folder, summary


def _trials(tasks: Sequence[Task], jobs: int, address: str | None) -> Generator[SweepTrial, None, None]:
    """Live trials run one at a time, since they would disturb each other's timings."""
    simulated = all(task.config.runtime == "sim" for task in tasks)
    if simulated and address:
        from cluster.runtime.live.tasks import map_on_cluster

        return map_on_cluster(run_trial, tasks, address, [task.config for task in tasks])
    if simulated and min(jobs, len(tasks)) > 1:
        return map_in_processes(run_trial, tasks, min(jobs, len(tasks)))
    return (run_trial(task, address) for task in tasks)


def _write(journal: Journal, summary: Summary) -> None:
    for trial in journal.trials:
        if trial.repro:
            write_file(journal.folder / repro_name(trial), trial.repro)
    write_summary(journal.folder, summary)
    write_file(journal.folder / "sweep.csv", comparison_csv(summary))
    write_report(journal.folder)
