"""Remembers the last few writes to each block, for `race` and for the history in a violation."""

from collections import defaultdict
from collections.abc import Iterable

from msgspec import Struct

from cluster.check.accesses import Access
from cluster.check.reads import READS
from cluster.protocol.commands import Forward
from cluster.protocol.layout import NO_BLOCK, Layout

_KEPT = 4


class Write(Struct, frozen=True, gc=False):
    """It has the operation in words only: the operation itself would keep a whole step's prompts alive."""

    place: int  # in the order of issue
    words: str
    request: int
    by_step: bool

    def __str__(self) -> str:
        return f"{self.words} request {self.request}"


class WriteHistory:
    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._writes: defaultdict[int, list[Write]] = defaultdict(list)

    def of(self, block: int) -> list[Write]:
        """The oldest first."""
        return self._writes.get(block, [])

    def add(self, accesses: Iterable[Access], place: int, words: str) -> None:
        for access in accesses:
            if access.writes:
                earlier = self._writes[access.block]
                earlier.append(Write(place, words, access.request, False))
                del earlier[:-_KEPT]

    def add_step(self, step: Forward, place: int, words: str) -> None:
        """Of a request's steps in a row, the last says enough."""
        size = self._layout.block_size
        for number, group in enumerate(self._layout.groups):
            written = READS[group.kind].written
            for chunk in step.chunks:
                write = Write(place, words, chunk.request.id, True)
                for block in chunk.tables[number][written(group, chunk, size)]:
                    if block == NO_BLOCK:
                        continue
                    earlier = self._writes[block]
                    if earlier and earlier[-1].by_step and earlier[-1].request == write.request:
                        earlier[-1] = write
                    else:
                        earlier.append(write)
                        del earlier[:-_KEPT]
