"""Works out, once for all layers of a group, which slots a step writes and which blocks it reads."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cluster.protocol.device import Piece
from cluster.protocol.layout import Group
from cluster.protocol.tags import MAX_POSITIONS, group_bits

Array = NDArray[np.int64]

_NEVER = MAX_POSITIONS  # as a slot's position: later than every query, and so always masked


class Span(NamedTuple):
    """The positions from `start` to `end` of a piece, which one pass runs."""

    piece: Piece
    start: int
    end: int
    row: int  # of its first token in the pass
    queries: int  # how many of its last positions need their attention worked out
    query_row: int  # of the first of those, among all queries


class Writes(NamedTuple):
    rows: Array
    blocks: Array
    slots: Array
    tags: list[int]  # empty when checks are off


class Reads(NamedTuple):
    """Spans of one shape, which attend in one batch. Each array has a row for each span."""

    query_rows: Array
    query_positions: Array
    blocks: Array  # padded with the span's own last block: any other may hold poison
    fresh_rows: Array  # tokens whose KV comes straight from this pass, after that of `blocks`
    key_positions: Array


def lay_out(pieces: Sequence[Piece], bounds: Sequence[tuple[int, int]], queries: Sequence[int]) -> list[Span]:
    spans, row, query_row = [], 0, 0
    for piece, (start, end), count in zip(pieces, bounds, queries, strict=True):
        spans.append(Span(piece, start, end, row, count, query_row))
        row += end - start
        query_row += count
    return spans


def ranges(starts: Sequence[int], counts: Sequence[int]) -> Array:
    """`count` numbers from each start, end to end."""
    sizes = np.asarray(counts, dtype=np.int64)
    shifts = np.asarray(starts, dtype=np.int64) - sizes.cumsum() + sizes
    numbers: Array = np.repeat(shifts, sizes) + np.arange(sizes.sum())
    return numbers


def plan_writes(spans: Sequence[Span], index: int, group: Group, block_size: int, replay: bool) -> Writes:
    """One mapping serves the KV and the tags, so a tag is where its KV is."""
    firsts, counts, capacities, offsets = [], [], [], []
    entries: list[int] = []
    stamps: list[int] = []
    for span in spans:
        table = span.piece.tables[index]
        capacity = len(table) * block_size if group.kind == "ring" else MAX_POSITIONS
        # A replay's earlier positions are not exact; a ring's earlier laps would be overwritten at once.
        first = max(span.start, span.end - (group.window - 1 if replay else capacity))
        skipped = 0 if group.kind == "ring" else first // block_size
        firsts.append(first)
        counts.append(span.end - first)
        capacities.append(capacity)
        offsets.append(len(entries) - skipped)
        entries += table[skipped:]
        if span.piece.stamps is not None:
            stamps += span.piece.stamps[first : span.end]
    entry, slots = np.divmod(ranges(firsts, counts) % np.repeat(capacities, counts), block_size)
    rows = ranges([span.row + first - span.start for span, first in zip(spans, firsts, strict=True)], counts)
    blocks = np.asarray(entries, dtype=np.int64)[entry + np.repeat(offsets, counts)]
    bits = group_bits(index)
    return Writes(rows, blocks, slots, [stamp | bits for stamp in stamps])


def entries_read(span: Span, group: Group, block_size: int) -> range:
    """The part of its table that a span's queries attend to, unless the group is a ring."""
    oldest = 0 if group.kind == "full" else max(0, span.end - span.queries - group.window + 1)
    return range(oldest // block_size, -(-span.end // block_size))


def plan_reads(spans: Sequence[Span], index: int, group: Group, block_size: int, replay: bool) -> list[Reads]:
    asking = [span for span in spans if span.queries]
    if replay or group.kind == "ring":
        alike = defaultdict(list)
        for span in asking:
            alike[span.queries, span.end - span.start, len(span.piece.tables[index])].append(span)
        return [_ring_reads(batch, index, block_size, replay) for batch in alike.values()]

    by_queries = defaultdict(list)
    for span in asking:
        by_queries[span.queries].append((span, entries_read(span, group, block_size)))
    return [
        _table_reads(batch, index, block_size)
        for needs in by_queries.values()
        for batch in _of_similar_length(needs)
    ]


def _of_similar_length(needs: list[tuple[Span, range]]) -> Iterator[list[tuple[Span, range]]]:
    """Padding costs as much as context does, so a long request does not share a batch with short ones."""
    while needs:
        shortest = max(len(entries) for _, entries in needs) * 3 // 4 - 4
        yield [need for need in needs if len(need[1]) >= shortest]
        needs = [need for need in needs if len(need[1]) < shortest]


def _table_reads(needs: list[tuple[Span, range]], index: int, block_size: int) -> Reads:
    """The step's own KV is in the blocks by the time they are read."""
    width = max(len(entries) for _, entries in needs)
    tables = [span.piece.tables[index][entries.start : entries.stop] for span, entries in needs]
    blocks = np.array([table + table[-1:] * (width - len(table)) for table in tables], dtype=np.int64)
    positions = _rows([entries.start * block_size for _, entries in needs], width * block_size)
    no_rows = np.empty((len(needs), 0), dtype=np.int64)
    return Reads(*_queries([span for span, _ in needs]), blocks, no_rows, positions)


def _ring_reads(spans: list[Span], index: int, block_size: int, replay: bool) -> Reads:
    """The ring as it was before the step, and then the step's own KV. A replay reads no block at all."""
    blocks = np.array([() if replay else span.piece.tables[index] for span in spans], dtype=np.int64)
    capacity = blocks.shape[1] * block_size
    newest = np.array([[span.start - 1] for span in spans])
    held = newest - (newest - np.arange(capacity)) % capacity
    held[held < 0] = _NEVER
    length = spans[0].end - spans[0].start
    positions = np.hstack([held, _rows([span.start for span in spans], length)])
    return Reads(*_queries(spans), blocks, _rows([span.row for span in spans], length), positions)


def _queries(spans: list[Span]) -> tuple[Array, Array]:
    count = spans[0].queries
    return _rows([span.query_row for span in spans], count), _rows(
        [span.end - count for span in spans], count
    )


def _rows(starts: list[int], length: int) -> Array:
    return np.array(starts, dtype=np.int64)[:, None] + np.arange(length)
