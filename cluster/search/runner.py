"""Runs a planner's scenarios in order, here or in helper processes."""

from collections.abc import Generator, Iterator
from contextlib import closing

from cluster.protocol.config import Config
from cluster.runtime.processes import map_in_processes
from cluster.search.plan import Planner, ahead
from cluster.search.trial import Trial, try_scenario
from cluster.search.watchdog import OutOfTime

_LARGEST_BATCH = 16


def trials(
    planner: Planner, limit: float, jobs: int, deadline: float | None
) -> Generator[tuple[Config, Trial], None, None]:
    """Raises `OutOfTime` at the deadline."""
    while jobs == 1 and planner.planned < limit:
        trial = try_scenario(planner.plan(), deadline)
        yield planner.ended(trial), trial
    if planner.planned >= limit:
        return
    batches = _Batches(planner, limit, jobs)
    results = map_in_processes(_try_all, batches, jobs, in_order=True, deadline=deadline)
    try:
        with closing(results):
            for batch in results:
                for trial in batch:
                    yield planner.ended(trial), trial
    except TimeoutError:
        raise OutOfTime from None


class _Batches(Iterator[list[Config]]):
    """It runs dry while the planner waits for results."""

    def __init__(self, planner: Planner, limit: float, jobs: int) -> None:
        self._planner, self._limit, self._jobs = planner, limit, jobs

    def __next__(self) -> list[Config]:
        planner = self._planner
        size = min(_LARGEST_BATCH, 1 + ahead(planner.planned) // (4 * self._jobs))
        batch: list[Config] = []
        while len(batch) < size and planner.ready and planner.planned < self._limit:
            batch.append(planner.plan())
        if not batch:
            raise StopIteration
        return batch


def _try_all(batch: list[Config]) -> list[Trial]:
    return [try_scenario(config) for config in batch]
