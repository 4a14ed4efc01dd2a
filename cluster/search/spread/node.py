"""One machine's share of a hunt: it imports the code under test once, and forks for each scenario."""

import time
from collections import deque
from contextlib import ExitStack
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

from cluster.protocol.config import Config
from cluster.runtime.isolation.child import watch
from cluster.search.isolated import IsolatedTrial
from cluster.search.probes import probes_in
from cluster.search.spread.parcel import Parcel
from cluster.search.trial import Trial
from cluster.search.warm_up import warm_up


class Job(NamedTuple):
    config: Config
    alone: bool  # no other scenario runs meanwhile, so it may create files
    probed: tuple[str, ...]  # the files that report their lines, by name
    cut_after_s: float | None


class NodeRunner:
    def __init__(self, parcel: Parcel, cores: int) -> None:
        parcel.unpack()
        warm_up(parcel.config)
        self._parcel, self._cores = parcel, cores
        self._waiting: deque[tuple[int, Job, float | None]] = deque()
        self._running: dict[int, IsolatedTrial] = {}
        self._probes, self._has_probes = ExitStack(), False

    def exchange(self, jobs: dict[int, Job]) -> dict[int, Trial | None]:
        """Takes more work, and gives what ends within a moment. None is for one that must be run alone."""
        for number, job in jobs.items():
            deadline = None if job.cut_after_s is None else time.monotonic() + job.cut_after_s
            self._waiting.append((number, job, deadline))
        self._start_more()
        watch([each.child for each in self._running.values()])
        ended = [number for number, each in self._running.items() if each.has_ended()]
        results = {number: self._running.pop(number).result() for number in ended}
        self._start_more()
        return results

    def close(self) -> None:
        for each in self._running.values():
            each.close()
        self._probes.close()

    def _start_more(self) -> None:
        while self._waiting and len(self._running) < self._cores:
            number, job, deadline = self._waiting.popleft()
            if job.probed and not self._has_probes:
                self._probes.enter_context(probes_in({name: _imported(name) for name in job.probed}))
                self._has_probes = True
            self._running[number] = IsolatedTrial(self._parcel.local(job.config), deadline, job.alone)


def _imported(name: str) -> Path:
    """As on the hunt's own machine, or each scenario would report the lines that importing it runs."""
    module = name.removesuffix(".py").removesuffix("/__init__").replace("/", ".")
    return Path(import_module(module).__file__ or "")
