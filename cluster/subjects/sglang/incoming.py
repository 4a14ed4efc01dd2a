"""Judges a prefill worker's writes into a decode worker by SGLang's transport contract.

The contract is in its `disaggregation/transport/base.py`. A write that is reported as done has stopped. One
that is reported as failed may go on for T_err, about 5 s. So the decode worker must hold every page that such
a write has yet to reach.
"""

from collections.abc import Callable
from dataclasses import dataclass

from cluster.protocol.results import Violation
from cluster.subjects.hosted.copies import AddressedJob
from cluster.subjects.sglang.frontend import RoutedRequest

T_ERR_NS = 5 * 10**9
HOLD_NS = 30 * 10**9  # how long SGLang waits for a writer to stop, by default
FREED_PAGE, AFTER_HOLD = "write-into-freed-page", "write-outlives-hold"


@dataclass(eq=False)
class IncomingWrite:
    job: AddressedJob
    routed: RoutedRequest  # as the decode worker knows it
    last_ns: int | None = None  # once it is reported as failed: when its remaining bytes land
    new: bool = True  # the decode worker has had no turn since it began

    def remaining(self) -> list[tuple[int, int]]:
        pairs = list(self.job.segments)
        return (
            pairs
            if self.job.moving is None and self.job.ok is None
            else pairs[len(pairs) - self.job.unmoved :]
        )


class IncomingWrites:
    """Times are on the engine's clock."""

    def __init__(self, blocks_of: Callable[[RoutedRequest, int], set[int]], speed: float) -> None:
        """`blocks_of` gives those that a request has on a rank."""
        self.writes: list[IncomingWrite] = []
        self._blocks_of, self._speed = blocks_of, speed

    def failed(self, job: AddressedJob, now_ns: int) -> int | None:
        """Returns when the last of it will land, if any is left."""
        for write in self.writes:
            if write.job is job and job.unmoved:
                write.last_ns = now_ns + round(T_ERR_NS / self._speed)
                return write.last_ns
        return None

    def forget(self, jobs: list[AddressedJob]) -> None:
        self.writes = [write for write in self.writes if write.job not in jobs]

    def land(self, now_ns: int) -> None:
        """What failed writes had left, at the last moment that the contract allows."""
        for write in [each for each in self.writes if each.last_ns is not None and each.last_ns <= now_ns]:
            for pair in write.remaining():
                for segment in write.job.segments[pair]:
                    segment.move()
            self.writes.remove(write)

    def check_new(self, now_ns: int, worker: str) -> Violation | None:
        """Before a turn, the worker holds what it held when these began. A quick one has already ended."""
        new = [write for write in self.writes if write.new]
        for write in new:
            write.new = False
        return self._first_stray([(write, list(write.job.segments)) for write in new], now_ns, worker)

    def check(self, now_ns: int, worker: str) -> Violation | None:
        self.writes = [write for write in self.writes if write.remaining()]
        return self._first_stray([(write, write.remaining()) for write in self.writes], now_ns, worker)

    def _first_stray(
        self, writes: list[tuple[IncomingWrite, list[tuple[int, int]]]], now_ns: int, worker: str
    ) -> Violation | None:
        for write, pairs in writes:
            if write.job.target.tier == "pool":
                rank = write.job.ranks[1] if write.job.ranks else 0
                freed = {target for _, target in pairs} - self._blocks_of(write.routed, rank)
                if freed:
                    self.writes.remove(write)
                    return self._violation(write, min(freed), now_ns, worker)
        return None

    def _violation(self, write: IncomingWrite, block: int, now_ns: int, worker: str) -> Violation:
        request, ended_ns = write.routed.request.id, write.routed.ended_ns
        if write.last_ns is not None:
            state = "was reported as failed, and may still write"
        else:
            state = "has yet to write" if write.remaining() else "has written"
        message = (
            f"a copy from {write.job.source} for request {request} {state} block {block}, "
            f"which {worker} no longer holds for that request"
        )
        held_long = ended_ns is not None and (now_ns - ended_ns + 1) * self._speed >= HOLD_NS
        rule = AFTER_HOLD if held_long and write.routed.hold_expired else FREED_PAGE
        return Violation("race", message, request, worker, block=block, rule=rule, kv_of=request)
