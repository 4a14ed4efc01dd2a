"""Tells when a worker takes turn after turn while virtual time stands still, as on timers of no length."""

from cluster.protocol.ids import Address
from cluster.protocol.results import Violation

_TURNS = 50_000
_TURNS_PER_REQUEST = 10
_LEAST_NS_PER_TURN = 1000


class Spinning(Exception):
    def __init__(self, violation: Violation) -> None:
        self.violation = violation


class SpinCheck:
    """No probe can reach such a worker, since a message takes time."""

    def __init__(self, requests: int) -> None:
        self._most = _TURNS + _TURNS_PER_REQUEST * requests
        self._idle: dict[str, list[int]] = {}  # by worker: how many turns in a row, and since when

    def worked(self, worker: Address) -> None:
        """One of its operations has ended."""
        self._idle.pop(worker.name, None)

    def idled(self, worker: Address, now_ns: int) -> None:
        """Raises `Spinning`."""
        idle = self._idle.setdefault(worker.name, [0, now_ns])
        idle[0] += 1
        if idle[0] < self._most:
            return
        turns, since_ns = self._idle.pop(worker.name)
        if now_ns - since_ns < turns * _LEAST_NS_PER_TURN:
            message = (
                f"{worker} took {turns:,} turns in {(now_ns - since_ns) / 1e6:g} ms and finished no work: "
                "it keeps waking itself, as with a timer of no length"
            )
            raise Spinning(Violation("progress", message, worker=worker.name, rule="time-stands-still"))
