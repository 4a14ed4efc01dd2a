"""Decides which new blocks are zeroed, and orders the zeroing on the compute lane."""

from typing import NamedTuple

from cluster.engine.sequence import Sequence
from cluster.protocol.commands import Zero
from cluster.protocol.layout import Layout
from cluster.protocol.outbox import Outbox


class Page(NamedTuple):
    """A block, and the table entry that it fills."""

    group: int
    entry: int
    block: int


class Allocation(NamedTuple):
    """The new blocks of a request whose KV up to `tokens` comes from a hit and then a load."""

    hit: int
    tokens: int
    fresh: list[Page]
    loaded: list[Page]  # the part of `fresh` that the load writes
    asynchronous: bool


class Zeroing:
    """A recycled block holds another group's bytes, which may read as NaN even under a mask."""

    def __init__(self, layout: Layout, out: Outbox) -> None:
        self.layout = layout
        self._out = out
        self._queued: list[tuple[Sequence, Page]] = []
        self._zeroed = [f"zeroing.{group.kind}.zeroed" for group in layout.groups]
        self._exempt = [f"zeroing.{group.kind}.exempt" for group in layout.groups]

    def exempt_blocks(self, allocation: Allocation) -> list[Page]:
        """Exactly what an asynchronous load writes: it does not wait for the compute lane, so zeroing
        could erase it. A synchronous load is ordered after the zeroing."""
        return allocation.loaded if allocation.asynchronous else []

    def admit(self, seq: Sequence, allocation: Allocation) -> None:
        exempt = set(self.exempt_blocks(allocation))
        for page in allocation.fresh:
            if page in exempt:
                self._out.counters[self._exempt[page.group]] += 1
            else:
                self.add(seq, page)

    def add(self, seq: Sequence, page: Page) -> None:
        self._out.counters[self._zeroed[page.group]] += 1
        self._queued.append((seq, page))

    def flush(self) -> None:
        """Issue what is queued. This must come before those blocks are used or freed."""
        if not self._queued:
            return
        op = self._out.next_op()
        for seq, _ in self._queued:
            seq.last_op = op
        blocks = tuple([page.block for _, page in self._queued])
        self._out.emit(Zero(op, blocks, tuple([(seq.request.id, page.group) for seq, page in self._queued])))
        self._queued.clear()
