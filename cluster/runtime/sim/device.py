"""A pool that holds tags and no KV."""

from collections import defaultdict
from collections.abc import Callable, Sequence

from cluster.protocol import tags
from cluster.protocol.device import Piece
from cluster.protocol.events import Sampled
from cluster.protocol.layout import Layout
from cluster.protocol.tokens import ALPHABET, expert_rows, logprob_of, next_token

Pages = defaultdict[int, list[int]]

_NOTHING = Sampled()
_ONE_TOKEN = [Sampled((token,), (logprob_of(token),)) for token in range(ALPHABET)]


def poisoned(layout: Layout) -> Pages:
    poison = [tags.POISON] * layout.block_size
    return defaultdict(lambda: poison)


class TagDevice:
    """A page is replaced, never changed, so a copy or a snapshot can simply share it."""

    def __init__(self, layout: Layout) -> None:
        self.pages = poisoned(layout)
        self._layout = layout
        self._zeros = [tags.ZERO] * layout.block_size
        self._bits = [tags.group_bits(number) for number in range(len(layout.groups))]
        self._states = [number for number, group in enumerate(layout.groups) if group.kind == "recurrent"]
        self._attention = [number for number in range(len(layout.groups)) if number not in self._states]

    def zero(self, blocks: Sequence[int]) -> None:
        self.pages.update(dict.fromkeys(blocks, self._zeros))

    def replay(self, pieces: Sequence[Piece]) -> None:
        for piece in pieces:
            for number, group in enumerate(self._layout.groups):
                if piece.stamps and not group.cacheable:
                    self._write(
                        piece, piece.stamps, number, max(0, piece.start - group.window + 1), piece.start
                    )

    def forward(self, pieces: Sequence[Piece]) -> list[Sampled]:
        results = []
        for piece in pieces:
            tokens, end = piece.tokens, len(piece.tokens)
            if piece.stamps:
                for number in self._attention:
                    self._write(piece, piece.stamps, number, piece.start, end)
                for number in self._states:
                    self._fold(piece, piece.stamps, number, end - max(0, piece.samples - 1))
            if piece.samples <= 1 and not piece.experts:
                results.append(_ONE_TOKEN[next_token(tokens[-1], end)] if piece.samples else _NOTHING)
                continue
            sampled = tuple([next_token(tokens[at], at + 1) for at in range(end - piece.samples, end)])
            results.append(
                Sampled(sampled, tuple(map(logprob_of, sampled)), self._rows(piece) if piece.experts else b"")
            )
        return results

    def launch(self, pieces: Sequence[Piece]) -> Callable[[], list[Sampled]]:
        return self.forward(pieces).copy

    def keep_drafts(self, pieces: Sequence[Piece]) -> None:
        for piece in pieces:
            for number in self._states:
                if piece.stamps and piece.samples > 1:
                    self._fold(piece, piece.stamps, number, len(piece.tokens))

    def read_tags(self, blocks: Sequence[int]) -> Callable[[], list[list[int]]]:
        snapshot = list(map(self.pages.__getitem__, blocks))
        return lambda: snapshot

    def corrupt(self, block: int, slot: int, rank: int = 0) -> None:
        self.pages[block] = page = self.pages[block].copy()
        page[slot] = tags.DAMAGED

    def _rows(self, piece: Piece) -> bytes:
        assert piece.stamps
        return expert_rows(piece.stamps[piece.start :], self._layout)

    def _fold(self, piece: Piece, stamps: list[int], group: int, end: int) -> None:
        size, bits = self._layout.block_size, self._bits[group]
        for entry in range(piece.start // size, (end - 1) // size + 1):
            self.pages[piece.tables[group][entry]] = [stamps[min(end, (entry + 1) * size) - 1] | bits] * size

    def _write(self, piece: Piece, stamps: list[int], group: int, start: int, end: int) -> None:
        size, table, bits = self._layout.block_size, piece.tables[group], self._bits[group]
        while start < end:
            slot, block = start % size, table[start // size % len(table)]  # only a ring wraps
            self.pages[block] = page = self.pages[block].copy()
            if start + 1 == end:
                page[slot] = stamps[start] | bits
                return
            stop = min(end, start - slot + size)
            page[slot : slot + stop - start] = [stamp | bits for stamp in stamps[start:stop]]
            start = stop
