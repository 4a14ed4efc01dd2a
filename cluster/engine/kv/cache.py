"""The KV cache as the scheduler sees it: look up, allocate, publish, trim and free."""

from collections.abc import Container

from cluster.engine.kv.groups import MANAGERS, WindowManager
from cluster.engine.kv.pool import Key, Pool
from cluster.engine.kv.zeroing import Allocation, Page, Zeroing
from cluster.engine.sequence import Sequence
from cluster.protocol.commands import Served
from cluster.protocol.config import Engine
from cluster.protocol.layout import NO_BLOCK, Layout
from cluster.protocol.outbox import Outbox


def held_blocks(seq: Sequence) -> list[int]:
    """Tail first, so that a cached prefix loses its end before its start."""
    return [block for table in seq.tables for block in reversed(table) if block != NO_BLOCK]


class KvCache:
    def __init__(self, engine: Engine, layout: Layout, zeroing: Zeroing, out: Outbox) -> None:
        self.block_size = engine.block_size
        self.pool = Pool(engine.blocks)
        self.zeroing = zeroing
        self.managers = [MANAGERS[group.kind](n, group, engine) for n, group in enumerate(layout.groups)]
        self.groups = frozenset(range(len(self.managers)))
        self.cacheable = frozenset(m.number for m in self.managers if m.group.cacheable)
        self.generation = 0
        # Any prefix of a full group's hit is a hit too, which is not so for a window: ask the full first.
        self._shared = sorted((self.managers[n] for n in self.cacheable), key=lambda m: not m.keeps_all)
        self._windows = [m for m in self.managers if isinstance(m, WindowManager)]
        self._prefix_cache = engine.prefix_cache
        self._out = out
        self._done_op = 0
        self._returning: dict[int, list[int]] = {}  # blocks to free, by the operation that they wait for

    def longest_hit(self, seq: Sequence, cached: Container[Key], have: int = 0) -> int:
        """How many tokens the first `have` and `cached` cover together, leaving one to compute."""
        self.refresh_hashes(seq)
        blocks = min(len(seq.tokens) - 1, seq.hit_limit) // self.block_size if self._shared else 0
        asked = None
        while blocks != asked:  # when one group shortens the hit, another's window moves and may have a gap
            asked = blocks
            for manager in self._shared:
                blocks = manager.longest_hit(cached, seq.hashes, have // self.block_size, blocks)
        return blocks * self.block_size

    def refresh_hashes(self, seq: Sequence) -> None:
        """Hash a waiting request's known tokens, afresh after a reset."""
        self._join_generation(seq)
        seq.extend_hashes(self.block_size)

    def _join_generation(self, seq: Sequence) -> None:
        if seq.generation != self.generation:
            seq.generation, seq.hashes = self.generation, []

    def reset(self) -> None:
        self.generation += 1
        self.pool.evict_idle()

    def local_hit(self, seq: Sequence) -> int:
        self._join_generation(
            seq
        )  # even with no look-up, or it would store under hashes that nobody asks for
        return self.longest_hit(seq, self.pool.cached) if self._prefix_cache else 0

    def admit(
        self, seq: Sequence, hit: int, tokens: int, end: int, groups: frozenset[int], asynchronous: bool
    ) -> Allocation | None:
        """Give it tables to continue from `tokens` with room up to `end`, or None if they do not fit.

        The first `hit` tokens come from the prefix cache, and a load fills `groups` up to `tokens`.
        """
        pool = self.pool
        wanted = [manager.needed(tokens, end) for manager in self.managers]
        hits: list[list[int]] = [[] for _ in wanted]
        for number in self.cacheable:
            hashes = seq.hashes[wanted[number].start : hit // self.block_size]
            hits[number] = [pool.cached[number, block_hash] for block_hash in hashes]
        shared = [block for blocks in hits for block in blocks]
        if not pool.fits(sum(map(len, wanted)) - len(shared), shared):
            return None
        pool.pin(shared)
        if shared and self._out.checked:
            self._out.emit(Served("pool", seq.request, tuple(shared)))
        allocation = Allocation(hit, tokens, [], [], asynchronous)
        tables = []
        for manager, entries, found in zip(self.managers, wanted, hits, strict=True):
            fresh = [Page(manager.number, entry, pool.take()) for entry in entries[len(found) :]]
            tables.append((*[NO_BLOCK] * entries.start, *found, *[page.block for page in fresh]))
            allocation.fresh.extend(fresh)
            if manager.number in groups:
                written = manager.needed(tokens, tokens)
                allocation.loaded.extend([page for page in fresh if page.entry in written])
        seq.tables = tuple(tables)
        seq.capacity = -(-end // self.block_size) * self.block_size
        seq.settled_blocks = hit // self.block_size
        self.zeroing.admit(seq, allocation)
        return allocation

    def grow(self, seq: Sequence, end: int) -> bool:
        """Make room up to position `end`, if the pool has it."""
        missing = [m.needed(end, end).stop - len(seq.tables[m.number]) for m in self.managers]
        if sum(missing) > self.pool.free:
            return False
        tables = []
        for number, (table, count) in enumerate(zip(seq.tables, missing, strict=True)):
            blocks = [self.pool.take() for _ in range(count)]
            for entry, block in enumerate(blocks, len(table)):
                self.zeroing.add(seq, Page(number, entry, block))
            tables.append((*table, *blocks))
        seq.tables = tuple(tables)
        seq.capacity = -(-end // self.block_size) * self.block_size
        return True

    def publishable_tokens(self, seq: Sequence) -> int:
        """How many tokens may be cached, stored or sent, however the request ends. The last sampled
        token has no KV, and drafts past the end never count."""
        return min(seq.computed, max(len(seq.request.prompt), len(seq.tokens) - 1))

    def publish(self, seq: Sequence) -> None:
        """Offer its newly completed blocks to the prefix cache."""
        first, seq.settled_blocks = seq.settled_blocks, self.publishable_tokens(seq) // self.block_size
        if not self._prefix_cache:
            return
        seq.extend_hashes(self.block_size)
        for number in self.cacheable:
            table = seq.tables[number]
            for entry in range(first, seq.settled_blocks):
                block = table[entry]
                if block != NO_BLOCK:
                    self.pool.cache((number, seq.hashes[entry]), block)

    def window_position(self, seq: Sequence) -> int:
        """Where its windows stand. A step in flight still reads the window of its own start."""
        return seq.computed

    def trim(self, seq: Sequence) -> None:
        """Give back the blocks that have left its windows."""
        position = self.window_position(seq)
        if position < seq.trim_at:
            return
        tables = list(seq.tables)
        for manager in self._windows:
            table, first = tables[manager.number], manager.needed(position, position).start
            self.pool.release([block for block in table[:first] if block != NO_BLOCK])
            tables[manager.number] = (NO_BLOCK,) * first + table[first:]
        seq.tables = tuple(tables)
        seq.trim_at = min([manager.next_trim(position) for manager in self._windows], default=seq.max_length)

    def last_use(self, seq: Sequence) -> int:
        """The operation that must end before its blocks are free."""
        return seq.last_op

    def free(self, seq: Sequence) -> None:
        op = self.last_use(seq)
        if op > self._done_op:
            self._out.mark("free_waits_for_compute")
            self._returning.setdefault(op, []).extend(held_blocks(seq))
        else:
            self.pool.release(held_blocks(seq))
        seq.tables = ()

    @property
    def blocks_are_returning(self) -> bool:
        return bool(self._returning)

    def compute_done(self, op: int) -> None:
        self._done_op = op
        if op in self._returning:
            self.pool.release(self._returning.pop(op))
