"""Gathers the blocks that a whole step reads, so that their tags are fetched at once, and judges them."""

from collections.abc import Sequence

from cluster.check.reads import Page, Reads
from cluster.protocol.device import Piece
from cluster.protocol.layout import NO_BLOCK
from cluster.protocol.results import Violation


class StepReads:
    """Of some groups. `holes` has the tables that lack a block; with any, the step cannot run."""

    def __init__(self, readers: Sequence[tuple[Reads, Piece]], groups: Sequence[int]) -> None:
        self.blocks: list[int] = []
        self.holes: list[Violation] = []
        self._plan: list[tuple[Reads, Piece, int, int, int]] = []  # with the group, and its table's slice
        for group in groups:
            for reads, piece in readers:
                first, stop = reads.entries(piece, group)
                mine = piece.tables[group][first:stop]
                if len(mine) < stop - first or NO_BLOCK in mine:
                    self.holes.append(reads.missing_block(piece, group, first, stop))
                self._plan.append((reads, piece, group, first, stop))
                self.blocks += mine

    def judge(self, pages: list[Page], rings: bool) -> list[Violation]:
        """`pages` has the tags of `blocks`."""
        violations, place = [], 0
        for reads, piece, group, first, stop in self._plan:
            mine = pages[place : place + stop - first]
            place += stop - first
            found = (
                reads.check_ring(piece, group, mine)
                if rings
                else reads.check_paged(piece, group, first, mine)
            )
            if found:
                violations.append(found)
        return violations
