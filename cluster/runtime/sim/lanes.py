"""The two lanes of one simulated device. Every operation has a start and an end."""

from collections.abc import Callable

from cluster.protocol.commands import Copy, Forward, Lane, Zero
from cluster.protocol.events import ComputeDone, CopyDone
from cluster.protocol.subject import OwnsMemory
from cluster.runtime.sim.network import Network

Compute = Callable[[Zero | Forward], ComputeDone | None]
"""Gives None if the worker is dead."""

Ended = Callable[[ComputeDone | CopyDone], None]

_PIECES = 4  # a copy reads and writes live memory this many times


class SimLanes:
    def __init__(
        self, network: Network, compute: Compute, owner: OwnsMemory | None = None, link_share: float = 1
    ) -> None:
        self.free_ns: dict[Lane, int] = {"compute": 0, "transfer": 0}
        self._link_free_ns: dict[int, int] = {}  # by rank, where each copies alone
        self._network, self._clock = network, network.clock
        self._compute, self._owner, self._link_share = compute, owner, link_share

    def occupy(self, lane: Lane, duration_ns: int, rank: int | None = None) -> int:
        """With `rank`, only that rank's transfer lane. A step waits for every rank, so theirs is one."""
        start_ns = max(self._clock.now_ns, self.free_ns[lane])
        if lane == "transfer" and rank is not None:
            start_ns = max(start_ns, self._link_free_ns.get(rank, 0))
            self._link_free_ns[rank] = start_ns + duration_ns
            return start_ns
        start_ns = max([start_ns, *(self._link_free_ns.values() if lane == "transfer" else ())])
        self.free_ns[lane] = start_ns + duration_ns
        return start_ns

    def compute(self, op: Zero | Forward, duration_ns: int, ended: Ended) -> None:
        start_ns = self.occupy("compute", duration_ns)
        self._clock.at(start_ns + duration_ns, self._computed, op, start_ns, ended)

    def copy(self, copy: Copy, share: float, ended: Ended, rank: int | None = None) -> None:
        """Each of its pages takes this share of the time of a whole block."""
        pages, copy_ns = len(copy.source_blocks), self._network.cost.copy_ns
        if not pages:
            start_ns = self.occupy(copy.lane, _EMPTY_COPY_NS, rank)
            self._clock.at(start_ns + _EMPTY_COPY_NS, self._copy_piece, copy, [0], 0, start_ns, ended)
            return
        share *= self._link_share
        start_ns = self.occupy(copy.lane, round(copy_ns(pages) * share), rank)
        size = max(1, -(-pages // _PIECES))
        copied = [0]
        for stop in [*range(size, pages, size), pages]:
            at_ns = start_ns + round(copy_ns(stop) * share)
            self._clock.at(at_ns, self._copy_piece, copy, copied, stop, start_ns, ended)

    def _computed(self, op: Zero | Forward, start_ns: int, ended: Ended) -> None:
        """Memory changes at the end, which is the worst moment for whoever did not wait."""
        if done := self._compute(op):
            ended(ComputeDone(done.op, done.results, done.violations, start_ns, self._clock.now_ns))

    def _copy_piece(self, copy: Copy, copied: list[int], stop: int, start_ns: int, ended: Ended) -> None:
        memories = self._network.memories
        if ok := copy.source in memories and copy.target in memories:
            if self._owner:
                self._owner.move(copy, copied[0], stop)
            else:
                read, write = memories[copy.source], memories[copy.target]
                for place in range(copied[0], stop):
                    write[copy.target_blocks[place]] = read[copy.source_blocks[place]]
            copied[0] = stop
        if stop < len(copy.source_blocks):
            return
        now_ns = self._clock.now_ns
        if copy.op is None:
            ended(CopyDone(copy.transfer, ok, copied[0], False, start_ns, now_ns))
        else:
            ended(ComputeDone(copy.op, started_ns=start_ns, ended_ns=now_ns))


_EMPTY_COPY_NS = 1000  # at none, a loop of empty loads would stop the clock, and no watchdog would see it
