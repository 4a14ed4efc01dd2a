"""`progress`: once faults stop, every request ends. Slowness is no violation; only standing still is."""

from cluster.protocol.config import Config
from cluster.protocol.messages import Report

_SHORTEST_NS = 1_000_000_000
_RECOMPUTES = 16


class Stillness:
    """Tells from rounds of reports when nothing more will happen by itself."""

    def __init__(self, config: Config) -> None:
        self._grace_ns = _SHORTEST_NS + round(20e6 * config.cost.latency_ms)
        self._timeouts_ns = 2 * config.transfer.lease_ns
        self._since_ns = 0
        self._operations = -1

    def moved(self, now_ns: int) -> None:
        self._since_ns = now_ns

    def is_final(self, now_ns: int, reports: dict[str, Report]) -> bool:
        operations = sum(report.operations for report in reports.values())
        if operations != self._operations or any(report.busy for report in reports.values()):
            self._operations, self._since_ns = operations, now_ns
        waiting = any(report.timers for report in reports.values())
        return now_ns - self._since_ns > self._grace_ns + (self._timeouts_ns if waiting else 0)


class Livelock:
    """Tells when the workers compute far more than the open requests hold, and nothing comes of it."""

    def __init__(self) -> None:
        self._baseline: int | None = None

    def moved(self) -> None:
        self._baseline = None

    def is_spinning(self, reports: dict[str, Report], open_tokens: int, open_requests: int) -> bool:
        computed = sum(report.computed_tokens for report in reports.values())
        if self._baseline is None:
            self._baseline = computed
        # While the oldest request grows, each of its blocks can cost a younger one a restart.
        return computed - self._baseline > open_tokens * max(_RECOMPUTES, open_tokens // open_requests)
