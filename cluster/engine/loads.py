"""Asynchronous loads: what a request reserves for one, and what happens when it ends, well or badly."""

from __future__ import annotations

from typing import TYPE_CHECKING

from msgspec.structs import replace

from cluster.engine.connector import Load
from cluster.engine.kv.zeroing import Page
from cluster.engine.sequence import Sequence, State
from cluster.protocol.commands import Admitted, LoadEnded
from cluster.protocol.layout import NO_BLOCK

if TYPE_CHECKING:
    from cluster.engine.node import Node


class Loads:
    def __init__(self, node: Node) -> None:
        self.node = node
        self.active: dict[int, Load] = {}  # by attempt

    def lookahead(self) -> int:
        """Tokens of room to reserve past a load. A loaded request is not preempted before its first step,
        so it must own that step's block already."""
        return 1

    def begin(self, load: Load) -> None:
        load.seq.state = State.LOADING
        self.active[load.seq.request.attempt] = load

    def abandon(self, seq: Sequence) -> None:
        """The request ended in mid-load. Its blocks stay held until the load is known to have stopped."""
        self.node.out.mark("ended_while_loading")

    def end(self, load: Load, failure: str | None = None, arrived: int = 0) -> None:
        """The load has stopped. After a failure, its first `arrived` pages are still good."""
        node, seq = self.node, load.seq
        del self.active[seq.request.attempt]
        node.out.emit(LoadEnded(load.id))
        if seq.state is State.ENDED:
            node.kv.free(seq)
            return
        seq.state = State.RUNNING
        if seq.admission and seq.submit.handoff:
            seq.admission = replace(seq.admission, transfer_ns=node.out.now_ns - seq.arrived_ns)
        if failure is None:
            self._resume(seq, load.tokens)
            return
        node.out.counters["transfers.failed"] += 1
        seq.may_load = False
        if node.config.transfer.on_failure == "fail":
            node.out.mark("failed_load_ends_request")
            node.scheduler.end(seq, "error", f"its load failed: {failure}")
        elif self._can_keep_prefix(seq):
            node.out.mark("failed_load_keeps_prefix")
            kept = min(load.hit + arrived * node.kv.block_size, load.tokens, len(seq.tokens) - 1)
            kept -= kept % node.kv.block_size
            self.rezero(seq, [page for page in load.pages if page.entry * node.kv.block_size >= kept])
            self._resume(seq, kept)
        else:
            node.out.mark("failed_load_starts_again")
            node.scheduler.requeue(seq)

    def rezero(self, seq: Sequence, pages: list[Page]) -> None:
        """These were exempt from zeroing for a load that did not fill them."""
        for page in pages:
            self.node.kv.zeroing.add(seq, page)
        self.node.kv.zeroing.flush()

    def _can_keep_prefix(self, seq: Sequence) -> bool:
        """Only with one group, held from its start: otherwise the pages that arrived are no prefix."""
        return len(seq.tables) == len(self.node.kv.cacheable) == 1 and seq.tables[0][0] != NO_BLOCK

    def _resume(self, seq: Sequence, tokens: int) -> None:
        seq.computed = seq.scheduled = tokens
        seq.just_loaded = True
        self.node.out.emit(Admitted(seq.request.attempt, tokens))
        self.node.scheduler.running.append(seq)
        self.node.scheduler.settle(seq)
