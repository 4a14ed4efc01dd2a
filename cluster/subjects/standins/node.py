"""A node that runs another project's whole engine, in simulated threads on the stand-ins."""

import gc
import logging
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any
from unittest.mock import patch

from msgspec import Struct

from cluster.engine.outbox import TICK, Outbox
from cluster.protocol.commands import Command, Copy, SetTimer
from cluster.protocol.config import Config
from cluster.protocol.events import ComputeDone, CopyDone, Event, Received, TimerFired
from cluster.protocol.ids import DRIVER, Address
from cluster.protocol.layout import Layout
from cluster.protocol.messages import Found, Message
from cluster.protocol.results import Violation
from cluster.protocol.subject import OwnsMemory
from cluster.subjects.blame import engine_crash
from cluster.subjects.lanes import CopyOwner, Job, Lanes
from cluster.subjects.standins import outside
from cluster.subjects.standins.loops import Coroutines
from cluster.subjects.standins.memory import Location
from cluster.subjects.standins.process import HeartbeatPacket, Packet, ReleasePacket, SimProcess
from cluster.subjects.standins.world import World

LEASE_S = 30  # what one `transfer.lease_s` reads as on an engine's clock


class Nudge(Message, frozen=True):
    """Gives a worker a turn, since something has reached one of its sockets."""


class ThreadsDue(Struct, frozen=True):
    """The token of the timer for the next thread to wake."""

    at_ns: int


class RealNodes(dict[Address, "RealNode"]):
    """Those of one run."""


@contextmanager
def _quietly() -> Iterator[None]:
    """An engine complains when its threads are ended under it, and when its destructors run outside them."""
    hook, level = sys.unraisablehook, logging.root.manager.disable
    sys.unraisablehook = lambda _: None
    logging.disable()
    try:
        yield
    finally:
        sys.unraisablehook = hook
        logging.disable(level)


def _collect(generation: int) -> None:
    """A destructor may wait for its threads, as that of Mooncake's store does for 5 s. They have ended."""
    sleep, collector = time.sleep, threading.get_ident()

    def give_up(seconds: float) -> None:
        if threading.get_ident() == collector:
            raise TimeoutError
        sleep(seconds)

    with patch("time.sleep", give_up):
        gc.collect(generation)


@cache
def _freeze_imports(modules: int) -> None:
    """An engine imports much only when it first needs it. Later collections need not walk through that."""
    gc.freeze()


class RealNode(OwnsMemory):
    """A subject sets `package` and `device`, and overrides `build`, `message`, `owner_of`, `holdings` and
    `blocks_in_use`."""

    package: str  # the engine's import name
    process: SimProcess

    def __init__(self, config: Config, layout: Layout, me: Address) -> None:
        self.config, self.layout = config, layout
        self.out = Outbox(config, me)
        self.lanes = Lanes(layout, self.out)
        self.speed = LEASE_S / config.transfer.lease_s  # of its engine's clock, over virtual time
        self.events_seen = 0  # other than timers of its own threads; an idle loop waits for the next
        self.routine_events = 0  # among those: ticks and heartbeats
        self._due_ns: int | None = None
        self._crashed = False

    def build(self) -> None:
        """Builds the engine with `process.threads.call`, registers its pool, and spawns its loop."""
        raise NotImplementedError

    def message(self, message: Message) -> None:
        """Takes each message from the driver or a peer. It runs in no thread, so it only queues work."""
        raise NotImplementedError

    def owner_of(self, block: int) -> CopyOwner | None:
        """The attempt that was last given this block of its pool."""
        raise NotImplementedError

    def owner_of_copy(self, read: Location, written: Location) -> CopyOwner | None:
        mine = written if written.memory == self.lanes.pool else read
        return (
            self.owner_of(mine.block) if mine.memory == self.lanes.pool and mine.block is not None else None
        )

    def copy_issued(self, job: Job) -> None:
        """Called in the thread that asks for a copy."""

    def label(self, packet: Packet) -> Iterable[Message]:
        return [packet]

    def tell_peer(self, peer: Address, note: Command) -> None:
        self.process.world.shared(RealNodes)[peer].out.emit(note)
        self.out.send(peer, Nudge())

    @property
    def has_timers(self) -> bool:
        return self.out.ticking

    @property
    def counters(self) -> dict[str, int]:
        return self.out.counters

    def start(self, now_ns: int, shared: dict[type, Any]) -> None:
        world: World = shared.get(World) or shared.setdefault(World, World(self.config.seed))
        world.shared(RealNodes)[self.out.me] = self
        world.advance(round(now_ns * self.speed))
        outside.watch()
        self.process = SimProcess(world, self.lanes, self.out, self)
        self.process.threads.paused = True  # it runs in its own turns only
        try:
            self.build()
        except BaseException:
            self.close()
            raise

    def move(self, copy: Copy, first: int, stop: int) -> None:
        self.process.copies.move(copy, first, stop)

    def kill(self) -> None:
        self.process.threads.kill()
        self.process.copies.stop_all()

    def close(self) -> None:
        """Ends every node of the run. Engines are collected now, so that no destructor runs in the next."""
        if not hasattr(self, "process"):
            return
        with _quietly():
            world = self.process.world
            nodes, coroutines = list(world.shared(RealNodes).values()), world.shared(Coroutines)
            world.close()
            coroutines.close_all()
            generation = max(node.generation_to_collect() for node in [self, *nodes])
            for node in nodes:
                vars(node).clear()
            _collect(generation)
        _freeze_imports(len(sys.modules))

    def generation_to_collect(self) -> int:
        """The oldest of the garbage collector's generations that its engine may have reached."""
        return 2

    def handle(self, now_ns: int, *events: Event) -> list[Command]:
        if self._crashed:
            return []
        self.out.now_ns = now_ns
        try:
            for event in events:
                self._event(event)
            self.process.streams.advance()
            self._run_threads(now_ns)
        except Exception as error:  # it reports its own death, so that this turn's marks are not lost
            self._crashed = True
            me, cause = self.out.me, engine_crash(error, self.package)
            self.out.send(DRIVER, Found(Violation("crash", f"{me} died: {cause}", worker=me.name)))
        if self.lanes.copies:
            self.out.want_tick()
        return self.out.drain()

    def _event(self, event: Event) -> None:
        match event:
            case TimerFired(ThreadsDue(at_ns)):
                self._due_ns = None if at_ns == self._due_ns else self._due_ns
                return
            case TimerFired(token) if token == TICK:
                self.out.ticking = False
                self.routine_events += 1
                self.lanes.poll()
            case ComputeDone(op):
                self.lanes.compute_done(op)
            case CopyDone():
                self.lanes.copy_done(event)
            case Received(sender, message) if not isinstance(message, Nudge):
                packet = message.packet if isinstance(message, ReleasePacket | HeartbeatPacket) else message
                self.routine_events += isinstance(message, HeartbeatPacket)
                if isinstance(packet, Packet):
                    self.process.deliver(sender, packet)
                self.message(message)
        self.events_seen += 1

    def _run_threads(self, now_ns: int) -> None:
        """A server beside the workers has no turns of its own, so it runs in everyone's."""
        world, engine_ns = self.process.world, round(now_ns * self.speed)
        mine = [self.process.threads, *[each for each in world.processes if SimProcess not in each.attached]]
        while True:
            for threads in mine:
                threads.run(engine_ns)
            woken = world.woken()
            if not any(threads in mine for threads in woken):
                break
        for threads in woken:
            if peer := threads.attached.get(SimProcess):
                self.out.send(peer.me, Nudge())
        wakes = [wake_ns for threads in mine if (wake_ns := threads.next_wake_ns) is not None]
        if wakes:
            due_ns = max(now_ns, int(min(wakes) / self.speed)) + 1
            if self._due_ns is None or due_ns < self._due_ns:
                self._due_ns = due_ns
                self.out.emit(SetTimer(due_ns - now_ns, ThreadsDue(due_ns)))
