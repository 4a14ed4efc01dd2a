"""Asks every worker for a report, round after round, and adds up what they have counted."""

from collections import Counter
from collections.abc import Iterable

from cluster.protocol.commands import Send
from cluster.protocol.ids import Address
from cluster.protocol.messages import Probe, Report
from cluster.protocol.results import MAX_SPANS, Span


class Probes:
    def __init__(self) -> None:
        self.counters: Counter[str] = Counter()
        self.busy_ns: Counter[str] = Counter()  # by worker
        self.spans: list[Span] = []
        self.reports: dict[str, Report] = {}  # of the latest round
        self.open = False
        self.asked_ns = 0  # when the latest round began
        self._number = 0
        self._awaited: set[Address] = set()

    def begin(self, workers: Iterable[Address], now_ns: int, explain: bool = False) -> list[Send]:
        self._number, self.asked_ns = self._number + 1, now_ns
        probes = [Send(worker, Probe(self._number, explain)) for worker in workers]
        self._awaited = {probe.to for probe in probes}
        self.reports, self.open = {}, True
        return probes

    def heard(self, worker: Address, report: Report) -> bool:
        """False if it answers an earlier round."""
        self.counters.update(report.counters)
        self.busy_ns[worker.name] += report.busy_ns
        self.spans += report.spans[: MAX_SPANS - len(self.spans)]
        if report.number != self._number:
            return False
        self.reports[worker.name] = report
        self._awaited.discard(worker)
        return True

    def lost(self, worker: Address) -> None:
        self._awaited.discard(worker)

    def close(self) -> bool:
        """True once for each round, when everyone has answered."""
        if not self.open or self._awaited:
            return False
        self.open = False
        return True
