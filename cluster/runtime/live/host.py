"""Carries out a worker's commands on three threads: the node's, and one for each lane. It needs no Ray."""

import sys
import threading
import time
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue
from typing import Protocol, TypeVar

from msgspec.structs import replace

from cluster.protocol.commands import Command, Copy, Forward, Hold, Lane, Send, SetTimer, Zero
from cluster.protocol.events import ComputeDone, CopyDone, Event
from cluster.protocol.ids import DRIVER, Address
from cluster.protocol.messages import Message
from cluster.runtime.fatal import Stack
from cluster.runtime.live.mailbox import Mailbox, WallClock

_T = TypeVar("_T")

Operation = Zero | Forward | Copy | Hold


class Hosted(Protocol):
    def handle(self, now_ns: int, *events: Event) -> list[Command]: ...

    def compute(self, op: Zero | Forward) -> ComputeDone: ...

    def last_report(self) -> Message: ...


class Memories(Protocol):
    def copy(self, copy: Copy) -> int: ...

    def link_is_down(self, copy: Copy) -> bool: ...

    def settle(self) -> None: ...


class _Stop(Exception):
    """Ends the node's thread."""


class WorkerHost:
    """`send` gets one turn's messages for one party. `crashed` gets the exception that ended the worker."""

    def __init__(
        self,
        node: Hosted,
        memories: Memories,
        send: Callable[[Address, list[Message]], None],
        crashed: Callable[[BaseException], None],
    ) -> None:
        self._node = node
        self._memories = memories
        self._send = send
        self._crashed = crashed
        self._mailbox = Mailbox()
        self._turn: tuple[int, list[Event]] | None = None  # the node's thread and its events, in mid-turn
        self._turn_seen: object = None
        self._looks = 0
        self._lanes: dict[Lane, SimpleQueue[Operation | None]] = {
            "compute": SimpleQueue(),
            "transfer": SimpleQueue(),
        }

    def start(self, clock: WallClock) -> None:
        threading.Thread(target=self._run_node, args=(clock,), name="node", daemon=True).start()
        for name, lane in self._lanes.items():
            threading.Thread(target=self._run_lane, args=(lane, clock), name=name, daemon=True).start()

    def post(self, event: Event) -> None:
        self._mailbox.post(event)

    def stop(self) -> None:
        self._mailbox.post(_Stop())

    def stuck_at(self, looks: int) -> Stack | None:
        """The node's stack, once so many calls in a row have found it still in the same turn."""
        turn = self._turn
        self._looks = self._looks + 1 if turn is self._turn_seen else 0
        self._turn_seen = turn
        if turn and self._looks == looks and (frame := sys._current_frames().get(turn[0])):
            return traceback.extract_stack(frame)
        return None

    def _run_node(self, clock: WallClock) -> None:
        try:
            while True:
                events = self._mailbox.take()
                self._turn = threading.get_ident(), events
                commands = self._node.handle(clock.now_ns(), *events)
                self._turn = None
                self._dispatch(commands)
        except _Stop:
            pass
        except (Exception, SystemExit) as error:
            self._send(DRIVER, [self._node.last_report()])
            self._crashed(error)
        for lane in self._lanes.values():
            lane.put(None)

    def _dispatch(self, commands: Iterable[Command]) -> None:
        batches: defaultdict[Address, list[Message]] = defaultdict(list)
        for command in commands:
            match command:
                case Send():
                    batches[command.to].append(command.message)
                case SetTimer():
                    self._mailbox.set_timer(command)
                case Zero() | Forward():
                    self._lanes["compute"].put(command)
                case Copy() | Hold():
                    self._lanes[command.lane].put(command)
                case _:
                    raise AssertionError(f"not a worker's command: {command}")
        for party, messages in batches.items():
            self._send(party, messages)

    def _run_lane(self, lane: SimpleQueue[Operation | None], clock: WallClock) -> None:
        try:
            while (operation := lane.get()) is not None:
                if isinstance(operation, Hold):
                    time.sleep(operation.duration_ns / 1e9)
                    continue
                started_ns = clock.now_ns()
                done = self._carry_out(operation)
                self.post(replace(done, started_ns=started_ns, ended_ns=clock.now_ns()))
        except (Exception, SystemExit) as error:
            self._mailbox.post(error)

    def _carry_out(self, operation: Zero | Forward | Copy) -> ComputeDone | CopyDone:
        if not isinstance(operation, Copy):
            done = self._node.compute(operation)
            self._memories.settle()  # a GPU may only have queued the work, and `done` frees its blocks
            return done
        whole = self._memories.copy(operation)
        if operation.op is not None:
            return ComputeDone(operation.op)
        ok = whole == len(operation.source_blocks)
        return CopyDone(
            operation.transfer, ok, whole, link_down=not ok and self._memories.link_is_down(operation)
        )


def on_temporary_thread(work: Callable[[], _T]) -> _T:
    """Keeps torch work off long-lived threads, so that the compute lane has the only OpenMP team.

    A thread that has used torch keeps a team of helpers until it ends. With more helpers than cores, GNU
    OpenMP puts them to sleep between operations, and every step of the model pays to wake them.
    """
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(work).result()
