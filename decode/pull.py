"""Pull hand-off, decode side: keep the lease alive, read the blocks, then confirm that the lease held."""

from collections import defaultdict
from dataclasses import dataclass

from cluster.engine.connector import Connector, NodeView, Offer
from cluster.engine.copies import Copies
from cluster.engine.loads import Load
from cluster.engine.sequence import Sequence
from cluster.protocol.commands import Copy
from cluster.protocol.events import CopyDone, Event, Received
from cluster.protocol.ids import Memory, TransferId
from cluster.protocol.messages import Handoff, Heartbeat, Heartbeats, PeerDied, Release, Released
from cluster.protocol.outbox import HEARTBEATS_PER_LEASE

_LONG_QUEUE = 16


@dataclass
class Read:
    load: Load
    handoff: Handoff
    copy: CopyDone | None = None
    ticks: int = 0  # since it asked for confirmation
    holder_died: bool = False


class PullConnector(Connector):
    def __init__(self, node: NodeView) -> None:
        super().__init__(node)
        self.queued: dict[int, Handoff] = {}  # by attempt
        self.copies: Copies[Read] = Copies(node)
        self._loads = node.loads
        self._confirming: dict[TransferId, Read] = {}
        self._ticks = 0
        # These aim at one request's heartbeat, so it must be a message of its own.
        aimed = any(fault.kind in ("delay", "drop", "duplicate") for fault in node.config.faults)
        self._beats_apart = aimed or bool(node.config.cost.delays)

    def arrived(self, seq: Sequence) -> None:
        if handoff := seq.submit.handoff:
            self.queued[seq.request.attempt] = handoff
            self._renew(handoff)

    def offer(self, seq: Sequence, hit: int) -> Offer | None:
        handoff = self.queued.get(seq.request.attempt)
        if handoff is None or hit > handoff.tokens:
            return None
        # Even after a whole local hit, reading the private groups spares their replay.
        has_private = self.kv.cacheable != self.kv.groups
        return Offer(handoff.tokens) if hit < handoff.tokens or has_private else None

    def loaded_groups(self, seq: Sequence) -> frozenset[int]:
        return self.kv.groups

    def admitted(self, seq: Sequence, load: Load | None) -> None:
        if load is None:
            self.left(seq)
            return
        handoff = self.queued.pop(seq.request.attempt)
        copy = Copy(
            transfer=load.id,
            request=seq.request.id,
            source=Memory(handoff.lease.issuer),
            target=Memory(self.out.me),
            source_blocks=tuple([handoff.tables[page.group][page.entry] for page in load.pages]),
            target_blocks=tuple([page.block for page in load.pages]),
        )
        self.copies.start(copy, Read(load, handoff))

    def left(self, seq: Sequence) -> None:
        if handoff := self.queued.pop(seq.request.attempt, None):
            self.out.mark("lease_released_unread")
            self.release(handoff)

    def on_event(self, event: Event) -> bool:
        match event:
            case CopyDone() if read := self.copies.claim(event):
                read.copy, read.load.seq.copied_ns = event, self.out.now_ns
                self.copy_stopped(read)
                return True
            case Received(message=Released(load, held)) if load in self._confirming:
                if not held:
                    self.out.mark("confirmation_refused")
                self.finish(self._confirming.pop(load), None if held else "its lease no longer held")
                return True
            case Received(message=PeerDied(peer)):
                self.queued = {key: h for key, h in self.queued.items() if h.lease.issuer != peer}
                for read in self.copies.pending.values():
                    read.holder_died |= read.handoff.lease.issuer == peer
                for read in [read for read in self._confirming.values() if read.handoff.lease.issuer == peer]:
                    self.finish(self._confirming.pop(read.load.id), f"{peer} died")
        return False

    def tick(self) -> None:
        self._ticks += 1
        beat = self._ticks % (self.out.lease_ticks // HEARTBEATS_PER_LEASE) == 0
        if self.queued or self.copies.pending:
            self.out.want_tick()
        if beat:
            self._renew_all([*self.queued.values(), *[read.handoff for read in self.copies.pending.values()]])
        self.poll()
        for read in list(self._confirming.values()):
            read.ticks += 1
            if read.ticks > self.out.lease_ticks:
                self.out.mark("confirmation_timed_out")
                self.finish(self._confirming.pop(read.load.id), "its lease was never confirmed")
                continue
            if read.ticks > 1:  # it has waited a whole tick
                self.out.send(
                    read.handoff.lease.issuer, Release(read.handoff.lease, read.load.id, resend=True)
                )
            self.out.want_tick()

    def holdings(self) -> dict[str, int]:
        return {"hand-offs": len(self.queued) + len(self.copies.pending) + len(self._confirming)}

    def poll(self) -> None:
        """A completion can be lost, so it is asked for until it comes."""
        self.copies.poll()

    def copy_stopped(self, read: Read) -> None:
        if read.holder_died:
            self.finish(read, f"{read.handoff.lease.issuer} died")
        elif read.load.seq.finish:
            self.discard(read)
        else:
            self.confirm(read)

    def discard(self, read: Read) -> None:
        """Nobody will use what was read, so there is nothing to confirm."""
        self.release(read.handoff)
        self._loads.end(read.load)

    def confirm(self, read: Read) -> None:
        """Only the holder knows whether the blocks were still this request's while they were read."""
        self._confirming[read.load.id] = read
        self.out.send(read.handoff.lease.issuer, Release(read.handoff.lease, read.load.id))
        self.out.want_tick()

    def release(self, handoff: Handoff) -> None:
        self.out.send(handoff.lease.issuer, Release(handoff.lease))

    def finish(self, read: Read, lease_failure: str | None) -> None:
        assert read.copy is not None
        if lease_failure:
            self._loads.end(read.load, lease_failure)
        else:
            self._loads.end(
                read.load, None if read.copy.ok else "the copy stopped part-way", read.copy.copied
            )

    def _renew_all(self, handoffs: list[Handoff]) -> None:
        """A message for each would cost a long queue its length times its wait."""
        if self._beats_apart or len(handoffs) < _LONG_QUEUE:
            for handoff in handoffs:
                self._renew(handoff)
            return
        by_issuer = defaultdict(list)
        for handoff in handoffs:
            by_issuer[handoff.lease.issuer].append(handoff.lease)
        for issuer, leases in by_issuer.items():
            self.out.send(issuer, Heartbeats(tuple(leases)))

    def _renew(self, handoff: Handoff) -> None:
        self.out.send(handoff.lease.issuer, Heartbeat(handoff.lease))
        self.out.want_tick()
