"""Asynchronous loads: what a request reserves for one, and what happens when it ends, well or badly."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

from msgspec.structs import replace

from cluster.engine.kv.cache import KvCache
from cluster.engine.kv.zeroing import Page
from cluster.engine.queues import Queues
from cluster.engine.sequence import Sequence, State
from cluster.protocol.commands import Admitted, LoadEnded
from cluster.protocol.config import Config
from cluster.protocol.events import Sampled
from cluster.protocol.ids import TransferId
from cluster.protocol.layout import NO_BLOCK
from cluster.protocol.messages import Finish
from cluster.protocol.outbox import Outbox


@dataclass(frozen=True)
class Load:
    """An offer that was taken. An asynchronous one lasts until the connector calls `Loads.end`."""

    id: TransferId
    seq: Sequence
    hit: int
    tokens: int
    pages: list[Page]  # to be written, group by group, in table order
    synchronous: bool
    connector: str  # its class's name


class Lifecycle(Protocol):
    """What loads and connectors may ask of the scheduler."""

    @property
    def live(self) -> Mapping[int, Sequence]: ...
    def accept(self, seq: Sequence, sampled: Sampled) -> Finish | None: ...
    def settle(self, seq: Sequence) -> None: ...
    def end(self, seq: Sequence, finish: Finish, error: str = "") -> None: ...
    def requeue(self, seq: Sequence) -> None: ...


class Loads:
    scheduler: Lifecycle  # set once it is built: it starts loads, and they hand their requests back to it

    def __init__(self, config: Config, queues: Queues, kv: KvCache, out: Outbox) -> None:
        self.active: dict[int, Load] = {}  # by attempt
        self.kv, self.out = kv, out
        self._queues = queues
        self._on_failure = config.transfer.on_failure

    def lookahead(self) -> int:
        """Tokens of room to reserve past a load. A loaded request is not preempted before its first step,
        so it must own that step's block already."""
        return 1

    def begin(self, load: Load) -> None:
        self._queues.move(load.seq, "load")
        self.active[load.seq.request.attempt] = load

    def abandon(self, seq: Sequence) -> None:
        """The request ended in mid-load. Its blocks stay held until the load is known to have stopped."""
        self.out.mark("ended_while_loading")

    def end(self, load: Load, failure: str | None = None, arrived: int = 0) -> None:
        """The load has stopped. After a failure, its first `arrived` pages are still good."""
        seq = load.seq
        del self.active[seq.request.attempt]
        self.out.emit(LoadEnded(load.id, failure is None))
        if failure is None:
            self.count(load)
        if seq.state is State.ENDED:
            self.kv.free(seq)
            return
        self._queues.move(seq, "load_done" if failure is None else "load_failed")
        if seq.admission and seq.submit.handoff:
            began_ns = seq.arrived_ns + seq.admission.decode_queue_ns
            seq.admission = replace(seq.admission, transfer_ns=(seq.copied_ns or self.out.now_ns) - began_ns)
        if failure is None:
            self._resume(seq, self.resume_at(load))
            return
        self.out.counters["transfers.failed"] += 1
        seq.may_load = False
        if self._on_failure == "fail":
            self.out.mark("failed_load_ends_request")
            self.scheduler.end(seq, "error", f"its load failed: {failure}")
        elif self._can_keep_prefix(seq):
            self.out.mark("failed_load_keeps_prefix")
            kept = min(load.hit + arrived * self.kv.block_size, load.tokens, len(seq.tokens) - 1)
            kept -= kept % self.kv.block_size
            self.rezero(seq, [page for page in load.pages if page.entry * self.kv.block_size >= kept])
            self._resume(seq, kept)
        else:
            self.out.mark("failed_load_starts_again")
            self.scheduler.requeue(seq)

    def resume_at(self, load: Load) -> int:
        """Every loaded token counts as computed. A recurrent state holds them all, for good."""
        return load.tokens

    def count(self, load: Load) -> None:
        self.out.counters[f"loads.{load.connector}"] += load.seq.state is not State.ENDED  # or none reads it
        self.out.counters[f"hits.{load.connector}"] += load.tokens - load.hit

    def rezero(self, seq: Sequence, pages: list[Page]) -> None:
        """These were exempt from zeroing for a load that did not fill them."""
        for page in pages:
            self.kv.zeroing.add(seq, page)
        self.kv.zeroing.flush()

    def _can_keep_prefix(self, seq: Sequence) -> bool:
        """Only with one group, held from its start: otherwise the pages that arrived are no prefix."""
        return len(seq.tables) == len(self.kv.cacheable) == 1 and seq.tables[0][0] != NO_BLOCK

    def _resume(self, seq: Sequence, tokens: int) -> None:
        seq.computed = seq.scheduled = tokens
        seq.just_loaded = True
        self.out.emit(Admitted(seq.request.attempt, tokens))
        self.scheduler.settle(seq)
