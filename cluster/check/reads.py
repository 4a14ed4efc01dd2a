"""One class for each group kind: which slots a forward pass reads, and whether their real tags are right."""

from collections.abc import Iterator, Sequence

from cluster.check.content import Slot, check_content, check_first_state, check_zeroing
from cluster.protocol import tags
from cluster.protocol.commands import Chunk
from cluster.protocol.device import Piece
from cluster.protocol.layout import NO_BLOCK, Group, Layout, Table
from cluster.protocol.results import Violation

PageTags = list[int]


class GroupReads:
    """Follows one run's reads of a group that keeps every token. The other kinds read less."""

    before_pass = False  # whether its pages are judged as the pass found them, not as it left them

    def __init__(
        self, layout: Layout, number: int, stamps: list[int], drafts: set[int], zeroed: bool
    ) -> None:
        self._layout, self._number, self._group = layout, number, layout.groups[number]
        self._stamps, self._drafts = stamps, drafts
        self._zeroed = zeroed  # whether the subject promises zeros under the mask
        # By entry, a page that needs no closer look: its own tags and then zeros, or a full one that passed.
        self._right: list[PageTags] = []
        self._covered = 0  # the positions in those
        self._size, self._bits = layout.block_size, tags.group_bits(number)

    @staticmethod
    def oldest(group: Group, start: int) -> int:
        """The first position that the token at `start` attends to."""
        return 0

    @classmethod
    def written(cls, group: Group, chunk: Chunk, size: int) -> slice:
        """The entries that a chunk writes, whatever its start turns out to be."""
        start = chunk.start - chunk.unsure
        if chunk.replay and not group.cacheable:
            start = cls.oldest(group, start)
        return slice(start // size, (chunk.start + len(chunk.tokens) - 1) // size + 1)

    @classmethod
    def touched(cls, group: Group, table: Table, chunk: Chunk, size: int) -> tuple[Table, Table]:
        """The blocks that a chunk only reads, and those that it writes."""
        written = cls.written(group, chunk, size)
        return table[cls.oldest(group, chunk.start - chunk.unsure) // size : written.start], table[written]

    def entries(self, piece: Piece) -> tuple[int, int]:
        """The slice of its table that the piece reads."""
        return 0, (len(piece.tokens) - 1) // self._size + 1

    def missing_block(self, piece: Piece, first: int, stop: int) -> Violation:
        """For a table that lacks one of those entries."""
        table, kind = piece.tables[self._number], self._group.kind
        entry = next(e for e in range(first, stop) if e >= len(table) or table[e] == NO_BLOCK)
        position = max(entry * self._size, self.oldest(self._group, piece.start))
        message = (
            f"request {piece.request} needs position {position}, but its {kind} table has no block there"
        )
        return Violation("content", message, piece.request, group=kind, position=position)

    def check(self, piece: Piece, first: int, pages: list[PageTags]) -> Violation | None:
        """The pass has run, so its own new slots are checked too."""
        size, right, start, stamps = self._size, self._right, piece.start, self._stamps
        slot = start % size
        if slot and start == self._covered == len(stamps) - 1:  # most steps: one more token in a page
            right[-1][slot] = stamps[start] | self._bits
            self._covered += 1
            if pages == right[first:]:
                return None
        else:
            self._expect_from(min(start, self._covered) // size)  # `start` is the lower after rejected drafts
        if pages != right[first:]:
            attended = range(self.oldest(self._group, start), len(piece.tokens))
            for entry, page in enumerate(pages, first):
                if page != right[entry] and (violation := self._judge_page(piece, entry, page, attended)):
                    return violation
        full = start // size  # no draft is left in these
        right[first:full] = pages[: full - first]
        return None

    def _expect_from(self, entry: int) -> None:
        size, bits = self._size, self._bits
        wanted = [stamp | bits for stamp in self._stamps[entry * size :]]
        wanted += [tags.ZERO] * (-len(wanted) % size)
        self._right[entry:] = [wanted[low : low + size] for low in range(0, len(wanted), size)]
        self._covered = len(self._stamps)

    def _judge_page(self, piece: Piece, entry: int, page: PageTags, attended: range) -> Violation | None:
        for position, slot in enumerate(self._slots(piece, entry, page), entry * self._size):
            if position in attended:
                violation = check_content(self._layout, slot, position, self._stamps)
            elif self._zeroed:
                violation = check_zeroing(self._layout, slot, position, self._stamps, self._drafts)
            else:
                continue
            if violation:
                return violation
        return None

    def _slots(self, piece: Piece, entry: int, page: PageTags) -> Iterator[Slot]:
        block = piece.tables[self._number][entry]
        return (Slot(piece.request, self._number, block, offset, tag) for offset, tag in enumerate(page))


class WindowReads(GroupReads):
    @staticmethod
    def oldest(group: Group, start: int) -> int:
        return max(0, start - group.window + 1)

    def entries(self, piece: Piece) -> tuple[int, int]:
        return self.oldest(self._group, piece.start) // self._size, (len(piece.tokens) - 1) // self._size + 1


class RingReads(WindowReads):
    before_pass = True  # a chunk attends to its fresh KV before it writes the ring

    @classmethod
    def written(cls, group: Group, chunk: Chunk, size: int) -> slice:
        return slice(0, None)

    def entries(self, piece: Piece) -> tuple[int, int]:
        return 0, max(1, len(piece.tables[self._number]))

    def check(self, piece: Piece, first: int, pages: list[PageTags]) -> Violation | None:
        layout, stamps, bits = self._layout, self._stamps, self._bits
        held = [tag for page in pages for tag in page]
        attended = range(self.oldest(self._group, piece.start), piece.start)
        for position in attended:
            if held[position % len(held)] != stamps[position] | bits:
                return check_content(layout, self._ring_slot(piece, held, position), position, stamps)
        for index in range(piece.start, piece.start + len(held) - len(attended)) if self._zeroed else ():
            if held[index % len(held)] != tags.ZERO:
                slot = self._ring_slot(piece, held, index)
                if violation := check_zeroing(layout, slot, None, stamps, self._drafts):
                    return violation
        return None

    def _ring_slot(self, piece: Piece, held: list[int], position: int) -> Slot:
        place = position % len(held)
        entry, offset = divmod(place, self._size)
        return Slot(piece.request, self._number, piece.tables[self._number][entry], offset, held[place])


class RecurrentReads(GroupReads):
    """A chunk reads the state after the token before it, and overwrites the state of each block it runs."""

    before_pass = True

    @staticmethod
    def oldest(group: Group, start: int) -> int:
        return max(0, start - 1)

    def entries(self, piece: Piece) -> tuple[int, int]:
        entry = self.oldest(self._group, piece.start) // self._size
        return entry, entry + 1

    def check(self, piece: Piece, first: int, pages: list[PageTags]) -> Violation | None:
        for slot in self._slots(piece, first, pages[0]):
            if piece.start:
                violation = check_content(self._layout, slot, piece.start - 1, self._stamps)
            else:
                violation = check_first_state(self._layout, slot, self._stamps) if self._zeroed else None
            if violation:
                return violation
        return None


READS = {
    "full": GroupReads,
    "window": WindowReads,
    "private_window": WindowReads,
    "ring": RingReads,
    "recurrent": RecurrentReads,
}


class Reads:
    """Follows one run of one request, in every group."""

    def __init__(self, layout: Layout, stamps: list[int], unzeroed: Sequence[str] = ()) -> None:
        self.drafts: set[int] = set()  # stamps of its own that it does not keep, such as every draft's
        self.groups = [
            READS[group.kind](layout, number, stamps, self.drafts, group.kind not in unzeroed)
            for number, group in enumerate(layout.groups)
        ]


class StepReads:
    """A step's reads of some groups, whose tags are fetched at once. With any `holes` it cannot run."""

    def __init__(self, readers: Sequence[tuple[Reads, Piece]], groups: Sequence[int]) -> None:
        self.blocks: list[int] = []
        self.holes: list[Violation] = []
        self._plan: list[tuple[GroupReads, Piece, int, int]] = []  # with its table's slice
        for group in groups:
            for run, piece in readers:
                reads = run.groups[group]
                first, stop = reads.entries(piece)
                mine = piece.tables[group][first:stop]
                if len(mine) < stop - first or NO_BLOCK in mine:
                    self.holes.append(reads.missing_block(piece, first, stop))
                self._plan.append((reads, piece, first, stop))
                self.blocks += mine

    def judge(self, pages: list[PageTags]) -> list[Violation]:
        """`pages` has the tags of `blocks`."""
        violations, place = [], 0
        for reads, piece, first, stop in self._plan:
            if found := reads.check(piece, first, pages[place : place + stop - first]):
                violations.append(found)
            place += stop - first
        return violations
