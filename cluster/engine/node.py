"""A worker's logic as a pure function from events to commands."""

from collections.abc import Callable
from typing import Literal, NamedTuple

from cluster.engine.admission import Admitter
from cluster.engine.chain import Chain
from cluster.engine.connector import Connector
from cluster.engine.kv.cache import KvCache
from cluster.engine.kv.zeroing import Zeroing
from cluster.engine.loads import Loads
from cluster.engine.policy import Policy
from cluster.engine.queues import Queues
from cluster.engine.scheduler import Scheduler
from cluster.engine.sequence import Sequence
from cluster.engine.stores.experts.connector import ExpertsConnector
from cluster.engine.stores.experts.store import Writer
from cluster.engine.stores.offload import OffloadConnector
from cluster.parts import Parts
from cluster.protocol.commands import Command, Stray
from cluster.protocol.config import Config
from cluster.protocol.events import ComputeDone, CopyDone, Event, Received, TimerFired
from cluster.protocol.ids import Address, TransferId
from cluster.protocol.layout import Layout
from cluster.protocol.messages import Abort, Evict, Fail, Finish, PushDone, Release, Released, Reset, Submit
from cluster.protocol.outbox import Outbox


class RoleParts(NamedTuple):
    """What makes a worker a prefill or a decode worker."""

    policy: type[Policy]
    connectors: Callable[[Config], list[type[Connector]]]


class Node:
    def __init__(
        self,
        config: Config,
        layout: Layout,
        me: Address,
        role: RoleParts,
        parts: Parts,
        writer: type[Writer] = Writer,
    ) -> None:
        self.config = config
        self.layout = layout
        self.out = Outbox(config, me)
        self.kv = parts[KvCache](config.engine, layout, parts[Zeroing](layout, self.out), self.out)
        queues, self.chain = Queues(), Chain()
        kv, out, chain, policy = self.kv, self.out, self.chain, parts[role.policy](config.engine)
        self.loads = parts[Loads](config, queues, kv, out)
        self.admitter = parts[Admitter](queues, kv, out, policy, chain, self.loads)
        self.scheduler = parts[Scheduler](config, queues, kv, out, policy, chain, self.loads, self.admitter)
        self.loads.scheduler = self.scheduler
        connectors = role.connectors(config)
        if config.offload.blocks:
            connectors.insert(0 if config.offload.first else len(connectors), OffloadConnector)
        for kind in connectors + parts.added(Connector):
            chain.add(parts[kind](self))
        if config.capture_experts:
            chain.add(parts[ExpertsConnector](self, parts, writer()))

    def handle(self, now_ns: int, *events: Event) -> list[Command]:
        """Take in the events in order, then plan once."""
        self.out.now_ns = now_ns
        for event in events:
            if isinstance(event, ComputeDone):
                self.kv.compute_done(event.op)
                self.scheduler.apply(event)
                if not event.results:
                    self.chain.on_event(event)
            elif isinstance(event, TimerFired):
                self.out.ticking = False
                self.tick()
            else:
                if isinstance(event, Received):
                    self._receive(event)
                if not self.chain.on_event(event):
                    self._unclaimed(event)
        self.scheduler.plan()
        for observer in self.chain.observers:
            observer.turn_ended()
        self.kv.zeroing.flush()
        return self.out.drain()

    def holdings(self) -> dict[str, int]:
        return {
            "blocks": self.blocks_in_use,
            "requests": len(self.scheduler.live),
            **self.chain.holdings(),
        }

    @property
    def blocks_in_use(self) -> int:
        return self.kv.pool.size - self.kv.pool.free

    @property
    def has_timers(self) -> bool:
        return self.out.ticking

    @property
    def counters(self) -> dict[str, int]:
        return self.out.counters

    def tick(self) -> None:
        """Runs on an idle worker too: it may still wait for leases and completions."""
        self.chain.tick()

    def stray(self, side: Literal["receive", "send"], transfer: TransferId) -> None:
        """A completion may come after a cancellation, or twice. It changes nothing."""
        self.out.counters["transfers.stray_completions"] += 1
        self.out.emit(Stray(side, transfer))

    def add(self, seq: Sequence, refuse: bool) -> None:
        (self.refuse if refuse else self.scheduler.add)(seq)

    def refuse(self, seq: Sequence) -> None:
        """Turn a request away. It still arrives first, so that connectors give back what it brought."""
        self.scheduler.add(seq)
        self.scheduler.end(seq, "error", f"{self.out.me} refused it")

    def interrupt(self, attempt: int, finish: Finish, error: str = "") -> None:
        """End a request from outside, unless it has ended already."""
        if seq := self.scheduler.live.get(attempt):
            self.scheduler.end(seq, finish, error)

    def _receive(self, event: Received) -> None:
        match event.message:
            case Submit(refuse=refuse) as submit:
                self.add(Sequence(submit, self.out.now_ns), refuse)
            case Abort(attempt):
                self.interrupt(attempt, "abort")
            case Fail(attempt):
                self.interrupt(attempt, "error", f"injected error on {self.out.me}")
            case Reset(preempt):
                if preempt:
                    self.scheduler.requeue_all()
                self.kv.reset()
            case Evict():
                self.kv.pool.evict_idle()

    def _unclaimed(self, event: Event) -> None:
        match event:
            case CopyDone(transfer=transfer, resend=False):
                self.stray("receive", transfer)
            case Received(message=PushDone(load=load, resend=False) | Released(load=load, resend=False)):
                self.stray("receive", load)
            case Received(message=Release(lease=lease, resend=False)):
                self.stray("send", lease)
