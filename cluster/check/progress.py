"""`progress`: once faults stop, every request ends. Slowness is no violation; only standing still is.
`leak`: at rest, every block, pin, lease and slot is back.

A round of reports waits for its slowest worker, so a report may be as old as the round's `asked_ns`.
"""

from collections.abc import Collection, Iterable

from cluster.protocol.config import Config
from cluster.protocol.messages import Report
from cluster.protocol.results import Violation

STILL = "nothing is running and nothing will time out"
SPINNING = "the workers keep computing or copying without producing a token"

_SHORTEST_NS = 1_000_000_000
_RECOMPUTES = 16
_OPERATIONS_PER_TOKEN = 4  # at worst a zeroing, a forward pass, a load and a store


class Stillness:
    """Tells from rounds of reports when nothing more will happen by itself."""

    def __init__(self, config: Config, longest_wait_leases: int) -> None:
        self._grace_ns = _SHORTEST_NS + round(20e6 * config.cost.slowest_ms)
        self._timeouts_ns = longest_wait_leases * config.transfer.lease_ns
        self._since_ns = 0
        self._operations = -1

    def moved(self, now_ns: int) -> None:
        self._since_ns = now_ns

    def is_final(self, asked_ns: int, now_ns: int, reports: dict[str, Report]) -> bool:
        operations = sum(report.operations for report in reports.values())
        if operations != self._operations or any(report.busy for report in reports.values()):
            self._operations, self._since_ns = operations, now_ns
        waiting = any(report.timers for report in reports.values())
        return asked_ns - self._since_ns > self._grace_ns + (self._timeouts_ns if waiting else 0)


class Livelock:
    """Tells when the workers do far more than the open requests need, and nothing comes of it."""

    def __init__(
        self, config: Config, most_recomputes: int | None = None, cancels_prefill: bool = True
    ) -> None:
        self._most_recomputes, self._cancels_prefill = most_recomputes, cancels_prefill
        engine, workers = config.engine, len(config.workers.roles())
        # What requests that have ended may still cost: their steps in flight, and storing their blocks.
        replicas = sum(config.parallelism(role).replicas for role in config.workers.roles().values())
        self._spare_tokens = replicas * engine.steps_in_flight * engine.max_batched_tokens
        self._spare_operations = workers * _OPERATIONS_PER_TOKEN * engine.blocks
        self._unwanted = self._moved_ns = 0
        self._baseline: tuple[int, int] | None = None

    def submitted(self, tokens: int) -> None:
        """A prefill worker may finish one prompt before it hears of an abort, or all if it never does."""
        self._unwanted = max(self._unwanted, tokens) if self._cancels_prefill else self._unwanted + tokens

    def moved(self, now_ns: int) -> None:
        self._baseline, self._moved_ns = None, now_ns

    def is_spinning(self, asked_ns: int, reports: dict[str, Report], open_lengths: Iterable[int]) -> bool:
        if asked_ns < self._moved_ns:  # it may leave out work that has come to something since
            return False
        computed = sum(report.computed_tokens for report in reports.values())
        operations = sum(report.operations for report in reports.values())
        if self._baseline is None:
            self._baseline = computed, operations
            return False
        lengths = list(open_lengths)
        # While the oldest request grows, each of its blocks can cost a younger one a restart.
        times = self._most_recomputes or max(_RECOMPUTES, sum(lengths) // max(1, len(lengths)))
        needed = sum(lengths) * times + self._unwanted
        return (
            computed - self._baseline[0] > needed + self._spare_tokens
            or operations - self._baseline[1] > needed * _OPERATIONS_PER_TOKEN + self._spare_operations
        )


def never_ends(requests: Collection[int], problem: str, reports: dict[str, Report]) -> Violation:
    first, others = min(requests), len(requests) - 1
    holders = "; ".join(f"{name} holds {held(report)}" for name, report in reports.items() if held(report))
    message = f"request {first}{f' and {others} more' if others else ''} will never end: {problem}"
    return Violation(
        "progress",
        f"{message} ({holders})" if holders else message,
        first,
        rule="livelock" if problem == SPINNING else "",
    )


def held(report: Report) -> str:
    """Empty when all is back."""
    return ", ".join(f"{name}: {count}" for name, count in report.holdings.items() if count)


def leaks(reports: dict[str, Report]) -> list[Violation]:
    return [
        Violation(
            "leak",
            f"every request has ended, but {worker} still holds {held(report)}",
            worker=worker,
            rule=_what_leaked(report),
        )
        for worker, report in reports.items()
        if held(report)
    ]


def _what_leaked(report: Report) -> str:
    """Blocks and requests are often held by something else that leaked, so they count last."""
    names = [name for name, count in report.holdings.items() if count]
    return min(names, key=lambda name: (name == "blocks", name == "requests", name)).replace(" ", "-")
