"""Works out which slots a forward pass reads, and puts their real tags to `content` and `zeroing`."""

from collections.abc import Iterator

from cluster.check.content import Slot, check_content
from cluster.check.zeroing import check_zeroing
from cluster.protocol import tags
from cluster.protocol.device import Piece
from cluster.protocol.layout import NO_BLOCK, Layout
from cluster.protocol.results import Violation

Page = list[int]


class Reads:
    """Follows one run of one request."""

    def __init__(self, layout: Layout, stamps: list[int], zeroed: bool = True) -> None:
        self._layout = layout
        self._stamps = stamps
        self._zeroed = zeroed  # whether the subject promises zeros under the mask
        self._zeros = [tags.ZERO] * layout.block_size
        self.drafts: set[int] = set()  # stamps of its own that it does not keep, such as every draft's
        # Full pages found right before, by group and entry: an equal page needs no second look.
        self._good: list[list[Page | None]] = [[] for _ in layout.groups]

    def entries(self, piece: Piece, group: int) -> tuple[int, int]:
        """The slice of its table that the piece reads."""
        spec, size = self._layout.groups[group], self._layout.block_size
        if spec.kind == "ring":
            return 0, max(1, len(piece.tables[group]))
        first = 0 if spec.kind == "full" else self._oldest(piece, group) // size
        return first, (len(piece.tokens) - 1) // size + 1

    def missing_block(self, piece: Piece, group: int, first: int, stop: int) -> Violation:
        """For a table that lacks one of those entries."""
        table, kind = piece.tables[group], self._layout.groups[group].kind
        entry = next(e for e in range(first, stop) if e >= len(table) or table[e] == NO_BLOCK)
        position = max(entry * self._layout.block_size, self._oldest(piece, group))
        message = (
            f"request {piece.request} needs position {position}, but its {kind} table has no block there"
        )
        return Violation("content", message, piece.request, group=kind, position=position)

    def check_paged(self, piece: Piece, group: int, first: int, pages: list[Page]) -> Violation | None:
        """`pages` are as the pass left them, so its own new slots are checked too."""
        size, good, bits = self._layout.block_size, self._good[group], tags.group_bits(group)
        if len(good) < first:
            good.extend([None] * (first - len(good)))
        seen = good[first : first + len(pages)]
        known = len(seen) if seen == pages[: len(seen)] else 0
        for entry in range(first + known, first + len(pages)):
            page, low = pages[entry - first], entry * size
            wanted = [stamp | bits for stamp in self._stamps[low : low + size]]
            wanted += self._zeros[len(wanted) :]
            if page != wanted:
                oldest = self._oldest(piece, group)
                for position, slot in enumerate(self._slots(piece, group, entry, page), low):
                    if violation := self._judge(slot, position, oldest <= position < len(piece.tokens)):
                        return violation
            if low + size <= piece.start:  # no draft is left in it
                good[entry : entry + 1] = [page]
        return None

    def check_ring(self, piece: Piece, group: int, pages: list[Page]) -> Violation | None:
        """`pages` are as the pass found them: a chunk attends to its fresh KV before it writes the ring."""
        size = self._layout.block_size
        slots = [slot for entry, page in enumerate(pages) for slot in self._slots(piece, group, entry, page)]
        attended = range(self._oldest(piece, group), piece.start)
        for position in attended:
            if violation := self._judge(slots[position % (len(pages) * size)], position, True):
                return violation
        for index in range(piece.start, piece.start + len(slots) - len(attended)):
            if violation := check_zeroing(
                self._layout, slots[index % len(slots)], None, self._stamps, self.drafts
            ):
                return violation
        return None

    def _oldest(self, piece: Piece, group: int) -> int:
        spec = self._layout.groups[group]
        return 0 if spec.kind == "full" else max(0, piece.start - spec.window + 1)

    def _slots(self, piece: Piece, group: int, entry: int, page: Page) -> Iterator[Slot]:
        block = piece.tables[group][entry]
        return (Slot(piece.request, group, block, offset, tag) for offset, tag in enumerate(page))

    def _judge(self, slot: Slot, position: int, attended: bool) -> Violation | None:
        if attended:
            return check_content(self._layout, slot, position, self._stamps)
        return (
            check_zeroing(self._layout, slot, position, self._stamps, self.drafts) if self._zeroed else None
        )
