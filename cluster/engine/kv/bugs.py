"""Catalogued bugs in the KV cache."""

from cluster.engine.kv.cache import KvCache
from cluster.engine.kv.zeroing import Allocation, Page, Zeroing
from cluster.engine.sequence import Sequence
from cluster.parts import Bug
from cluster.protocol.layout import NO_BLOCK, Layout
from cluster.protocol.outbox import Outbox


class ZeroByTokenRange(Zeroing, Bug):
    """Exempts blocks by the loaded token range, which misses a private window and a ring."""

    name, check, source = "zero-by-token-range", "race", "vllm#59504"

    def exempt_blocks(self, allocation: Allocation) -> list[Page]:
        size = self.layout.block_size
        entries = range(allocation.hit // size, -(-allocation.tokens // size))
        return [page for page in super().exempt_blocks(allocation) if page.entry in entries]


class ExemptUnloadedGroups(Zeroing, Bug):
    """Exempts the new blocks of groups that the connector does not load."""

    name, check, source = "exempt-unloaded-groups", "zeroing", "the zeroing rule"

    def exempt_blocks(self, allocation: Allocation) -> list[Page]:
        if not allocation.asynchronous:
            return []
        loaded = {page.group for page in allocation.loaded}
        return allocation.loaded + [page for page in allocation.fresh if page.group not in loaded]


class StateBytesInAttention(Zeroing, Bug):
    """Gives a freed state block to attention unzeroed, where its bytes lie under the mask."""

    name, check, source = "state-bytes-in-attention", "zeroing", "vllm#35219"

    def __init__(self, layout: Layout, out: Outbox) -> None:
        super().__init__(layout, out)
        self._states: set[int] = set()

    def admit(self, seq: Sequence, allocation: Allocation) -> None:
        super().admit(seq, allocation)
        for page in allocation.loaded:
            self._note(page)

    def add(self, seq: Sequence, page: Page) -> None:
        was_state = page.block in self._states
        self._note(page)
        if page.block in self._states or not was_state:
            super().add(seq, page)

    def _note(self, page: Page) -> None:
        is_state = self.layout.groups[page.group].kind == "recurrent"
        (self._states.add if is_state else self._states.discard)(page.block)


class LateStepOverLoadedState(KvCache, Bug):
    """Frees a finished request's state at once, so a step planned ahead overwrites what a load puts there."""

    name, check, source = "late-step-over-loaded-state", "race", "vllm#45357"

    def free(self, seq: Sequence) -> None:
        tables = list(seq.tables)
        for manager, table in zip(self.managers, seq.tables, strict=False):
            if manager.group.kind == "recurrent":
                self.pool.release([block for block in reversed(table) if block != NO_BLOCK])
                tables[manager.number] = ()
        seq.tables = tuple(tables)
        super().free(seq)


class FreeBeforeStepEnds(KvCache, Bug):
    """Frees a finished request's blocks while a step planned ahead still writes them."""

    name, check, source = "free-before-step-ends", "race", "vllm#45357"

    def last_use(self, seq: Sequence) -> int:
        return 0


class EarlyWindowTrim(KvCache, Bug):
    """Frees window blocks by the scheduled count, under a step that still reads them."""

    name, check, source = "early-window-trim", "race", "vllm#47728"

    def window_position(self, seq: Sequence) -> int:
        return seq.scheduled
