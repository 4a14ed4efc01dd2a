"""Hands a planner's scenarios to other machines, and takes their results in order."""

import time
from collections import deque
from collections.abc import Iterator
from contextlib import closing, contextmanager
from itertools import count
from typing import Protocol

from cluster.protocol.config import Config
from cluster.protocol.results import Hunt
from cluster.search import runner
from cluster.search.hunt import Search
from cluster.search.isolated import is_isolated
from cluster.search.plan import Planner
from cluster.search.sources import files_for_feedback
from cluster.search.spread.node import Job
from cluster.search.trial import Trial


class Nodes(Protocol):
    """Machines that each have a `NodeRunner`. A job whose machine is lost is run by another."""

    @property
    def room(self) -> int:
        """For how many more jobs."""

    def start(self, number: int, job: Job) -> None: ...

    def ended(self) -> dict[int, Trial | None]:
        """Waits a moment. Raises `RunError` once no machine is left."""

    def notices(self) -> list[str]: ...

    def close(self) -> None: ...


class SpreadSearch(Search):
    """The planner sees what it would see on one machine, so it plans the same hunt."""

    def __init__(self, nodes: Nodes) -> None:
        self._nodes = nodes
        self._probed: tuple[str, ...] = ()

    @contextmanager
    def planner(self, base: Config) -> Iterator[Planner]:
        def put_probes_in() -> None:
            self._probed = tuple(files_for_feedback(base)) if is_isolated(base) else ()

        yield Planner(base, put_probes_in)

    def trials(self, planner: Planner, limit: float, jobs: int, end: float | None) -> runner.Results:
        """A scenario that would create files is run again while no other runs: machines may share a disk."""
        tickets, in_order = count(), deque[int]()
        jobs_out, ended = dict[int, Job](), dict[int, Trial]()
        again: dict[int, Config] = {}

        def start(number: int, config: Config, alone: bool) -> None:
            left_s = None if end is None else end + runner.GRACE_S - time.monotonic()
            jobs_out[number] = Job(config, alone, self._probed, left_s)
            nodes.start(number, jobs_out[number])

        with closing(self._nodes) as nodes:
            while in_order or runner.has_more(planner, limit, end):
                if again and not jobs_out:
                    start(min(again), again[min(again)], alone=True)
                while not again and nodes.room and runner.has_more(planner, limit, end):
                    in_order.append(next(tickets))
                    start(in_order[-1], planner.plan(), alone=False)
                for number, trial in nodes.ended().items():
                    job = jobs_out.pop(number)
                    if trial:
                        ended[number] = trial
                        again.pop(number, None)
                    else:
                        again[number] = job.config
                while in_order and in_order[0] in ended:
                    trial = ended.pop(in_order.popleft())
                    yield planner.ended(trial), trial

    def finish(self, hunt: Hunt) -> None:
        hunt.notices += self._nodes.notices()
