"""Replays traces, which record when each request came and how long it was, but not its text."""

from collections.abc import Hashable

from cluster.config.text import shown
from cluster.protocol.config import Config
from cluster.protocol.workload import Continues, WorkItem
from cluster.workload.arrival_times import arrival_times
from cluster.workload.columns import NumberColumn, ids_in
from cluster.workload.formats import Format
from cluster.workload.lazy_prompt import LazyPrompt, Segment, TokenSource
from cluster.workload.row import Row
from cluster.workload.rows import RowFile
from cluster.workload.selection import Selection
from cluster.workload.sessions import check_history

_BLOCK, _SCOPE = "block_size", "hash_id_scope"  # of a row's hash ids


def trace_items(
    config: Config, file: RowFile, trace: Format, source: TokenSource
) -> tuple[list[WorkItem], Selection]:
    workload = config.workload
    scale = workload.length_scale
    counts = {name: NumberColumn(file, name, whole=True) for name in (trace.prompt, trace.output, _BLOCK)}
    is_a_log = bool(trace.failed_without)  # which may leave a length out

    def length(row: Row, column: str, least: int = 0) -> int:
        return 0 if is_a_log and row.get(column) is None else counts[column].count(row, least)

    def why_not(row: Row) -> str | None:
        failed = not all(length(row, column) for column in trace.failed_without)
        return "failed requests, which have no tokens" if failed else None

    def tokens_of(row: Row) -> tuple[int, int]:
        return length(row, trace.prompt), length(row, trace.output)

    chosen = Selection(file, trace, workload, why_not, tokens_of)
    names: dict[Hashable, int] = {}  # numbers the hash ids as they first appear, whatever their size or type
    histories: dict[int | None, list[Segment]] = {}  # by row, for the last turn of each session
    items: list[WorkItem] = []
    times = arrival_times(config, len(chosen.rows), chosen.recorded_ns)
    for number, (row, link, at_ns) in enumerate(zip(chosen.rows, chosen.links, times, strict=True)):
        tokens = length(row, trace.prompt, 1)
        max_tokens = max(1, round(chosen.at_least_one(length(row, trace.output)) * scale))
        history, continues = histories.pop(link.previous, []), None
        if row.get(trace.hash_ids) is not None:
            stated = row.get(_BLOCK) is not None and counts[_BLOCK].count(row)
            block = workload.hash_block_tokens or stated or trace.hash_block_tokens
            segments = _hashed_segments(row, trace, tokens, block, scale, names)
            chosen.used(
                number, trace.prompt, trace.output, trace.hash_ids, _SCOPE, _BLOCK * (block == stated)
            )
        else:  # a session's row counts only what its turn adds
            check_history(row, sum(length for _, length in history))
            segments = [*history, _unshared(max(1, round(tokens * scale)), names)]
            if link.previous is not None:
                continues = Continues(link.previous, items[link.previous].max_tokens)
            chosen.used(number, trace.prompt, trace.output)
        if chosen.sessions.name_of(row) is not None:
            histories[number] = [*segments, _unshared(max_tokens, names)]
        items.append(
            WorkItem(
                prompt=LazyPrompt(source, segments),
                max_tokens=max_tokens,
                at_ns=at_ns,
                continues=continues,
                waits_for=link.waits_for,
                delay_ns=link.delay_ns,
                origin=row.origin,
            )
        )
    return items, chosen


def _unshared(length: int, names: dict[Hashable, int]) -> Segment:
    return names.setdefault(object(), len(names)), length


def _hashed_segments(
    row: Row, trace: Format, tokens: int, block: int, scale: float, names: dict[Hashable, int]
) -> list[Segment]:
    scope = str(row.get(_SCOPE))
    ids: list[Hashable] = [(scope, id_) for id_ in ids_in(row, trace.hash_ids)]
    needed = -(-tokens // block)
    if not trace.partial_block_hashed and len(ids) == tokens // block < needed:
        ids.append(object())
    if len(ids) != needed:
        raise row.error(
            f"{tokens} prompt tokens need a list of {needed} {trace.hash_ids}, one for every {block} "
            f"(workload.hash_block_tokens), not {shown(row.get(trace.hash_ids))}"
        )
    # Scaling the boundaries, not the lengths, keeps the rounding from adding up.
    ends = [max(1, round(min(tokens, (number + 1) * block) * scale)) for number in range(needed)]
    return [
        (names.setdefault(id_, len(names)), end - start)
        for id_, start, end in zip(ids, [0, *ends], ends, strict=False)
    ]
