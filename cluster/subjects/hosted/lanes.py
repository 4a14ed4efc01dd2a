"""A worker's two lanes, as another project's engine uses them: a compute stream, and copies beside it."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import chain, takewhile
from typing import Protocol

from cluster.protocol.commands import (
    ALL_LAYERS,
    Copy,
    Forward,
    LoadEnded,
    Poll,
    Published,
    Zero,
)
from cluster.protocol.events import CopyDone
from cluster.protocol.ids import Memory, TransferId
from cluster.protocol.layout import Layout
from cluster.protocol.messages import Request
from cluster.protocol.outbox import Outbox
from cluster.protocol.recent import Recent

_SPANS = 4096


class CopyOwner(Protocol):
    """The attempt at a request that a copy is for."""

    places: dict[int, tuple[int, int]]  # by block: its group and table entry

    @property
    def request(self) -> Request: ...


@dataclass(eq=False)
class Job:
    attempt: CopyOwner
    source: Memory
    source_blocks: Sequence[int]
    target: Memory
    target_blocks: Sequence[int]
    on_end: Callable[[bool], None] | None = None  # told whether it succeeded
    may_fail: bool = False  # otherwise a failed copy is tried again
    layers: int = ALL_LAYERS
    spans: set[tuple[int, int]] = field(default_factory=set)  # see `Copy`
    on_start: Callable[[Copy], None] | None = None  # told of each try
    whole_blocks: bool = True  # whether a store's tier takes each block for a full one
    ok: bool | None = None  # once it has ended
    echo_due: bool = False  # its completion was asked for again, so the first one may still come
    ranks: tuple[int, int] | None = None  # see `Copy`


class Lanes:
    def __init__(self, layout: Layout, out: Outbox) -> None:
        self.pool, self.host = Memory(out.me), Memory(out.me, "host")
        self.issued = self.computed = 0  # the last compute operation that was queued, and that ended
        self._layout, self._out = layout, out
        self.on_repeat: Callable[[Job], None] | None = None  # told when a fault repeats a load's success
        self._busy: deque[tuple[int, int]] = deque(maxlen=_SPANS)  # from when to when it had a copy running
        self._busy_from_ns = 0
        self._running: dict[TransferId, Job] = {}
        self._ended: Recent[TransferId, Job] = Recent()

    @property
    def copies(self) -> int:
        return len(self._running)

    def copying_ns(self, since_ns: int, now_ns: int) -> int:
        """For how much of that time it had a copy running."""
        spans = chain([(self._busy_from_ns, now_ns)] if self._running else [], reversed(self._busy))
        return sum(
            end - max(start, since_ns) for start, end in takewhile(lambda span: span[1] > since_ns, spans)
        )

    def compute(self, op: Zero | Forward | Copy) -> None:
        assert op.op is not None
        self.issued = op.op
        self._out.emit(op)

    def compute_done(self, op: int) -> None:
        self.computed = op

    def command_for(self, job: Job, op: int | None = None) -> Copy:
        return Copy(
            transfer=self._out.next_transfer(),
            request=job.attempt.request.id,
            source=job.source,
            target=job.target,
            source_blocks=tuple(job.source_blocks),
            target_blocks=tuple(job.target_blocks),
            op=op,
            layers=job.layers,
            spans=tuple(job.spans),
            ranks=job.ranks,
        )

    def start(self, job: Job) -> None:
        """At once, whatever the compute stream still has to do."""
        copy = self.command_for(job)
        if job.on_start:
            job.on_start(copy)
        if not self._running:
            self._busy_from_ns = self._out.now_ns
        self._running[copy.transfer] = job
        if job.target == self.host and job.whole_blocks:
            self._tell_stored(job)
        self._out.emit(copy)

    def copy_done(self, done: CopyDone) -> None:
        job = self._running.pop(done.transfer, None)
        if job is None:
            self._repeated(done)
            return
        if not self._running:
            self._busy.append((self._busy_from_ns, self._out.now_ns))
        counters = self._out.counters
        counters["transfers.count"] += 1
        counters["transfers.bytes"] += done.copied * self._layout.page_bytes
        counters["transfers.failed"] += not done.ok
        if not done.ok and not job.may_fail:
            self.start(job)
            return
        job.ok, job.echo_due = done.ok, done.resend
        self._ended.put(done.transfer, job)
        if job.target == self.pool:
            self._out.emit(LoadEnded(done.transfer, done.ok))
        if job.on_end:
            job.on_end(done.ok)

    def poll(self) -> None:
        for transfer in self._running:
            self._out.emit(Poll(transfer))

    def _repeated(self, done: CopyDone) -> None:
        job = self._ended.get(done.transfer)
        if (
            job is None
            or self.on_repeat is None
            or job.target != self.pool
            or done.resend
            or not (done.ok and job.ok)
        ):
            return
        if job.echo_due:
            job.echo_due = False
            return
        self.on_repeat(job)

    def _tell_stored(self, job: Job) -> None:
        attempt = job.attempt
        for block, slot in zip(job.source_blocks, job.target_blocks, strict=True):
            if block in attempt.places:
                group, entry = attempt.places[block]
                end = (entry + 1) * self._layout.block_size
                self._out.emit(Published("host", attempt.request, end, group, slot))
