"""Runs a planner's scenarios in order: here, in helper processes, or each in a process of its own."""

import math
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from functools import partial

from cluster.interrupts import uninterrupted
from cluster.protocol.config import Config
from cluster.runtime.isolation.child import watch
from cluster.runtime.processes import map_in_processes, usable_cores
from cluster.search.isolated import IsolatedTrial, is_isolated
from cluster.search.plan import Planner, ahead
from cluster.search.trial import Trial, try_scenario
from cluster.search.watchdog import OutOfTime

GRACE_S = 1  # past a hunt's `end`, for the scenario or the shrinking under way
_SHORT_HUNT_S = 3
_LARGEST_BATCH = 16
_WAITING_PER_JOB = 4  # results that came before their turn

Results = Generator[tuple[Config, Trial], None, None]


def has_more(planner: Planner, limit: float, end: float | None) -> bool:
    in_time = end is None or time.monotonic() < end or not planner.planned
    return in_time and planner.ready and planner.planned < limit


def trials(planner: Planner, limit: float, jobs: int, end: float | None) -> Results:
    """None but the first starts after `end`, by `time.monotonic`. Each that has started gives a result.
    With `jobs` of 0 it uses every core."""
    deadline = None if end is None else end + GRACE_S
    may_plan, started = partial(has_more, planner, limit, end), time.monotonic()
    if is_isolated(planner.base):
        yield from _each_in_a_child(planner, may_plan, jobs or usable_cores(), deadline)
        return
    cores = jobs or usable_cores()
    while may_plan() and (cores == 1 or not (jobs or _is_long(started, planner.planned, limit, end))):
        trial = _try_until(planner.plan(), deadline)
        yield planner.ended(trial), trial
    if may_plan():
        yield from _in_helpers(planner, may_plan, cores, deadline)


def _is_long(started: float, done: int, limit: float, end: float | None) -> bool:
    """Whether helpers will make up for the time that they take to start."""
    now = time.monotonic()
    if not done or now - started < _SHORT_HUNT_S:
        return False
    return (
        min((limit - done) * (now - started) / done, math.inf if end is None else end - now) > _SHORT_HUNT_S
    )


def _each_in_a_child(
    planner: Planner, may_plan: Callable[[], bool], jobs: int, deadline: float | None
) -> Results:
    """Scenarios that create files would see each other's, so from the first such one they take turns."""
    started, again = deque[IsolatedTrial](), deque[Config]()
    try:
        while True:
            running = [each.child for each in started if not each.has_ended()]
            if started and started[0].has_ended():
                if trial := started[0].result():
                    started.popleft()
                    yield planner.ended(trial), trial
                    continue
                jobs = 1
                while started:
                    started[0].close()
                    again.append(started.popleft().config)
            elif len(running) < jobs and len(started) < _WAITING_PER_JOB * jobs and (again or may_plan()):
                config = again.popleft() if again else planner.plan()
                with uninterrupted():
                    started.append(IsolatedTrial(config, deadline, alone=jobs == 1))
            elif started:
                watch(running)
            else:
                return
    finally:
        for each in started:
            each.close()


def _in_helpers(planner: Planner, may_plan: Callable[[], bool], jobs: int, deadline: float | None) -> Results:
    batches = _Batches(planner, may_plan, jobs)
    with closing(map_in_processes(partial(_try_all, deadline), batches, jobs, in_order=True)) as results:
        for batch in results:
            for trial in batch:
                config = planner.ended(trial or Trial())
                if trial:
                    yield config, trial


class _Batches(Iterator[list[Config]]):
    """It runs dry while the planner waits for results."""

    def __init__(self, planner: Planner, may_plan: Callable[[], bool], jobs: int) -> None:
        self._planner, self._may_plan, self._jobs = planner, may_plan, jobs

    def __next__(self) -> list[Config]:
        size = min(_LARGEST_BATCH, 1 + ahead(self._planner.planned) // (4 * self._jobs))
        batch: list[Config] = []
        while len(batch) < size and self._may_plan():
            batch.append(self._planner.plan())
        if not batch:
            raise StopIteration
        return batch


def _try_all(deadline: float | None, batch: list[Config]) -> list[Trial | None]:
    """None for each that there was no time to start."""
    return [
        _try_until(config, deadline) if deadline is None or time.monotonic() < deadline else None
        for config in batch
    ]


def _try_until(config: Config, deadline: float | None) -> Trial:
    try:
        return try_scenario(config, deadline)
    except OutOfTime:
        return Trial(cut=True)
