"""A node that runs another project's whole engine: on any runtime, and in simulated threads."""

import gc
import logging
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cache, partial
from typing import Any
from unittest.mock import patch

from msgspec import Struct

from cluster.protocol.commands import Command, Copy, Freed, SetTimer
from cluster.protocol.config import Config
from cluster.protocol.errors import CrashedAtStart, InputError
from cluster.protocol.events import ComputeDone, CopyDone, Event, Received, TimerFired
from cluster.protocol.ids import DRIVER, Address
from cluster.protocol.layout import Layout
from cluster.protocol.messages import Anomaly, Found, Message, PeerDied, Strike
from cluster.protocol.outbox import TICK, Outbox
from cluster.protocol.results import AT_START, Violation
from cluster.protocol.subject import OwnsDevice, OwnsMemory
from cluster.standins.folder import ScenarioFolder
from cluster.standins.host import ZMQ_CHANNEL, Deliver, Host
from cluster.standins.net.loops import Coroutines
from cluster.standins.patching import nothing, watching
from cluster.standins.python.unread import unread_errors
from cluster.standins.world import World
from cluster.subjects.hosted import outside
from cluster.subjects.hosted.blame import engine_crash, raise_if_adapter_failed, stack_of
from cluster.subjects.hosted.engine_log import counted_in
from cluster.subjects.hosted.host import HeartbeatPacket, Packet, SimHost
from cluster.subjects.hosted.lanes import CopyOwner, Job, Lanes
from cluster.subjects.hosted.memory import Location

LEASE_S = 30  # what one `transfer.lease_s` reads as on an engine's clock
LONGEST_WAIT_S = 2 * LEASE_S  # for a peer that has gone, on that clock


class Nudge(Message, frozen=True):
    """Gives a worker a turn, since something has reached one of its sockets."""


class ThreadsDue(Struct, frozen=True):
    """The token of the timer for the next thread to wake."""

    at_ns: int


class HostedNodes(dict[Address, "HostedNode"]):
    """Those of one run."""


@contextmanager
def _quietly() -> Iterator[None]:
    """An engine complains when its threads are ended under it, and when its destructors run outside them."""
    # `logging.disable` would write to each of its thousands of loggers, whose pages a fork then has to copy.
    with patch.object(sys, "unraisablehook", nothing), patch.object(logging.Logger, "handle", nothing):
        yield


def _collect(generation: int) -> None:
    """A destructor may wait for its threads, as that of Mooncake's store does for 5 s. They have ended."""
    sleep, collector = time.sleep, threading.get_ident()

    def give_up(seconds: float) -> None:
        if threading.get_ident() == collector:
            raise TimeoutError
        sleep(seconds)

    with patch("time.sleep", give_up):
        gc.collect(generation)
        gc.collect(generation)  # what a destructor took hold of, as NIXL's worker does, outlives one pass


@cache
def _freeze_imports(modules: int) -> None:
    """An engine imports much only when it first needs it. Later collections need not walk through that."""
    gc.freeze()


class EngineNode(OwnsDevice):
    """What such a node does on every runtime. A subject overrides `message`, `holdings`, `waits` and
    `blocks_in_use`."""

    package: str  # the engine's import name

    def __init__(self, config: Config, layout: Layout, me: Address) -> None:
        self.config, self.layout = config, layout
        self.out = Outbox(config, me)
        self.lanes = Lanes(layout, self.out)
        self.died_of: Violation | None = None

    def message(self, message: Message) -> None:
        """Takes each message from the driver or a peer. It runs in no thread, so it only queues work."""
        raise NotImplementedError

    def run_engine(self) -> None:
        """Until it waits. What kills it is raised here."""
        raise NotImplementedError

    @property
    def has_timers(self) -> bool:
        return self.out.ticking

    @property
    def counters(self) -> dict[str, int]:
        return self.out.counters

    def handle(self, now_ns: int, *events: Event) -> list[Command]:
        if self.died_of:
            return self.out.drain()
        self.out.now_ns = now_ns
        try:
            with counted_in(self.out.counters):
                for event in events:
                    self.event(event)
                self.run_engine()
        except Exception as error:
            self.report_crash(error)
        if self.lanes.copies:
            self.out.want_tick()
        return self.out.drain()

    def event(self, event: Event) -> None:
        match event:
            case TimerFired(token) if token == TICK:
                self.out.ticking = False
                self.lanes.poll()
            case ComputeDone(op):
                self.lanes.compute_done(op)
            case CopyDone():
                self.lanes.copy_done(event)
            case Received(message=message):
                self.message(message)

    def crash(self, error: BaseException, how: str = "died") -> Violation:
        """Raises `RunError` if the error is kvrig's own."""
        me, cause = self.out.me, engine_crash(error, self.package)
        return Violation(
            "crash", f"{me} {how}: {cause}", worker=me.name, history=stack_of(error, self.package)
        )

    def report_crash(self, error: Exception, how: str = "died") -> None:
        """It reports its own death, so that this turn's marks are not lost."""
        self.died_of = self.crash(error, how)
        self.out.send(DRIVER, Found(self.died_of, final=True))

    @contextmanager
    def starting(self) -> Iterator[None]:
        """Around building the engine. One that has started once with these settings must do so again."""
        try:
            with counted_in(self.out.counters, AT_START):
                yield
        except Exception as error:
            raise_if_adapter_failed(error, self.package, starting=True)
            if not self.out.me.incarnation:
                cause = engine_crash(error, self.package)
                raise (CrashedAtStart if _is_a_slip(error) else InputError)(
                    f"{self.package}: {self.out.me} does not start with this config: {cause}"
                ) from error
            self.report_crash(error, "died as it started again")


def _is_a_slip(error: Exception) -> bool:
    """Engines refuse a config with other errors than these, or with an assertion that says why."""
    if isinstance(error, AssertionError):
        return not error.args
    return isinstance(error, ArithmeticError | AttributeError | LookupError | NameError | TypeError)


class HostedNode(EngineNode, OwnsMemory):
    """In the simulator. A subject also sets `device`, and overrides `build` and `owner_of`."""

    host: SimHost

    def __init__(self, config: Config, layout: Layout, me: Address) -> None:
        super().__init__(config, layout, me)
        self.speed = LEASE_S / config.transfer.lease_s  # of its engine's clock, over virtual time
        self.events_seen = 0  # other than timers of its own threads; an idle loop waits for the next
        self.routine_events = 0  # among those: ticks and heartbeats
        self._due_ns: int | None = None
        self._peers_died_ns: dict[Address, int] = {}

    def build(self) -> None:
        """Builds the engine with `host.process.call`, registers its pool, and spawns its loop."""
        raise NotImplementedError

    def owner_of(self, block: int) -> CopyOwner | None:
        """The attempt that was last given this block of its pool."""
        raise NotImplementedError

    def watch_frees(self, on_free: Callable[[list[int]], None]) -> None:
        """From now on it calls that with the blocks that go back to its pool."""
        raise NotImplementedError

    def request_named(self, value: object) -> int | None:
        """The request that a value in the engine's code is, or names."""
        raise NotImplementedError

    def owner_of_copy(self, read: Location, written: Location) -> CopyOwner | None:
        mine = written if written.memory == self.lanes.pool else read
        return (
            self.owner_of(mine.block) if mine.memory == self.lanes.pool and mine.block is not None else None
        )

    def copy_issued(self, job: Job) -> None:
        """Called in the thread that asks for a copy."""

    def copy_failed(self, addresses: Sequence[int]) -> Iterable[CopyOwner]:
        return self.host.copies.owners_of(addresses)

    def carry(self, to: Address, channel: str, message: bytes, deliver: Deliver) -> None:
        if channel == ZMQ_CHANNEL:
            deliver(message)
        else:
            self.out.send(to, Packet(partial(deliver, message)))

    def tell_peer(self, peer: Address, note: Command) -> None:
        self.host.process.world.shared(HostedNodes)[peer].out.emit(note)
        self.out.send(peer, Nudge())

    def start(self, now_ns: int, shared: dict[type, Any]) -> None:
        world: World = shared.get(World) or shared.setdefault(
            World, World(self.config.seed, self.config.thread_order)
        )
        world.shared(HostedNodes)[self.out.me] = self
        world.advance(round(now_ns * self.speed))
        outside.watch()
        self.host = SimHost(world, self.lanes, self.out, self)
        self.host.process.paused = True  # it runs in its own turns only
        try:
            with self.starting():
                self.build()
        except BaseException:
            self.close()
            raise

    def last_checks(self, at_rest: bool) -> list[Violation]:
        if self.died_of:  # as it started again, and it has had no turn in which to say so
            return [self.died_of]
        errors = unread_errors(self.host.process)[:1]
        return [self.crash(error, "left an error unread in a future or a task") for error in errors]

    def wait_ended(self, request: int, peer: Address | None, since_ns: int) -> None:
        """A request no longer waits for KV from that peer. A timeout of a minute here is several in use."""
        if peer in self._peers_died_ns:
            since_ns, now_ns = max(since_ns, self._peers_died_ns[peer]), self.out.now_ns
            idle_ns = now_ns - since_ns - self.lanes.copying_ns(since_ns, now_ns)
            self.judge_wait(request, idle_ns, LONGEST_WAIT_S, f"dead {peer}")

    def judge_wait(self, request: int, waited_ns: int, longest_s: float, waited_for: str) -> None:
        waited_s = waited_ns * self.speed / 1e9
        if waited_s >= longest_s:
            message = f"request {request} waited {waited_s:.0f} s, on the engine's clock, for {waited_for}"
            self.out.send(DRIVER, Anomaly("wait", request, message))

    def move(self, copy: Copy, first: int, stop: int) -> None:
        self.host.copies.move(copy, first, stop)

    def kill(self) -> None:
        self.host.process.kill()
        self.host.copies.stop_all()

    def close(self) -> None:
        """Ends every node of the run. Engines are collected now, so that no destructor runs in the next."""
        if not hasattr(self, "host"):
            return
        with _quietly():
            world = self.host.process.world
            nodes, coroutines = list(world.shared(HostedNodes).values()), world.shared(Coroutines)
            folder = world.shared(ScenarioFolder) if world.has(ScenarioFolder) else None
            world.close()
            coroutines.close_all()
            generation = max(node.generation_to_collect() for node in [self, *nodes])
            for node in nodes:
                vars(node).clear()
            _collect(generation)
            if folder:
                outside.close_files_in(folder.path)
        _freeze_imports(len(sys.modules))

    def generation_to_collect(self) -> int:
        """The oldest of the garbage collector's generations that its engine may have reached."""
        return 2

    def event(self, event: Event) -> None:
        match event:
            case TimerFired(ThreadsDue(at_ns)):
                self._due_ns = None if at_ns == self._due_ns else self._due_ns
                return
            case Received(message=Strike(fault=fault)) if fault.kind == "clock_skew":
                self.host.skew_clock(fault.ms * self.speed / 1000, fault.rank)
            case Received(message=Strike() as strike):
                self.host.faults.arm(strike)
            case TimerFired() | Received(message=HeartbeatPacket()):
                self.routine_events += 1
            case Received(message=PeerDied(peer)):
                self._peers_died_ns.setdefault(peer, self.out.now_ns)
        super().event(event)
        if isinstance(event, Received) and (deliver := getattr(event.message, "deliver", None)):
            deliver()
        self.events_seen += 1

    def run_engine(self) -> None:
        """A server beside the workers has no turns of its own, so it runs in everyone's."""
        self.host.streams.advance()
        now_ns = self.out.now_ns
        world, engine_ns = self.host.process.world, round(now_ns * self.speed)
        mine = [self.host.process, *[each for each in world.processes if Host not in each.attached]]
        while True:
            for process in mine:
                process.run(engine_ns)
            woken = world.woken()
            if not any(process in mine for process in woken):
                break
        for process in woken:
            if peer := process.attached.get(Host):
                self.out.send(peer.out.me, Nudge())
        wakes = [wake_ns for process in mine if (wake_ns := process.next_wake_ns) is not None]
        if wakes:
            due_ns = max(now_ns, int(min(wakes) / self.speed)) + 1
            if self._due_ns is None or due_ns < self._due_ns:
                self._due_ns = due_ns
                self.out.emit(SetTimer(due_ns - now_ns, ThreadsDue(due_ns)))


def telling_frees() -> AbstractContextManager[None]:
    def start(real: Callable[..., None], node: HostedNode, *arguments: Any) -> None:
        real(node, *arguments)
        if not node.died_of:
            out = node.out
            node.watch_frees(lambda blocks: out.emit(Freed(tuple(blocks))) if blocks else None)

    return watching({(HostedNode, "start"): start})
