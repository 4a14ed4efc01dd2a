"""The loop that feeds a session its events and carries out its commands. It needs no Ray."""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Protocol

from cluster.driver.session import Session
from cluster.interrupts import Interrupts
from cluster.protocol.commands import Command, Deliver, Restart, Send, SetTimer
from cluster.protocol.events import Event, Start
from cluster.protocol.ids import Address
from cluster.protocol.messages import Message
from cluster.runtime.live.mailbox import Mailbox, WallClock
from cluster.runtime.observer import Observer


class WorkerSet(Protocol):
    def start(self) -> int: ...

    def send(self, to: Address, messages: list[Message]) -> None: ...

    def restart(self, worker: Address, rank: int) -> None: ...


class SessionLoop:
    """A server posts `ClientSubmit`, `ClientAbort` and `Drain` to `mailbox` from its own threads.

    It gets each turn's deliveries through `on_turn`. The callbacks run on the loop's thread, and must
    not wait.
    """

    def __init__(
        self,
        session: Session,
        observer: Observer | None = None,
        on_turn: Callable[[list[Deliver]], None] | None = None,
        on_ready: Callable[[], None] | None = None,
    ) -> None:
        self.session = session
        self.mailbox = Mailbox()
        self.started = False
        self._observer = observer or Observer()
        self.clock = WallClock(time.time_ns())  # counts from the start of the workers, once they are up
        self._on_turn = on_turn
        self._on_ready = on_ready

    def run(self, workers: WorkerSet, interrupts: Interrupts) -> None:
        """Start the workers, and return when the session is done."""
        with interrupts.allowed():
            self.clock = WallClock(workers.start())
        self.started = True
        if self._on_ready:
            self._on_ready()
        events: Sequence[Event] = [Start()]
        shown = None
        while True:
            self._observer.pulse()
            try:
                commands = self.session.handle(self.clock.now_ns(), *events)
            finally:
                self._observer.rest()
            self._dispatch(commands, workers)
            self._observer.violations(self.session.violations)
            if shown != (progress := self.session.progress()):
                shown = progress
                self._observer.progress(*progress)
            if self.session.done:
                return
            with interrupts.allowed():
                events = self.mailbox.take()

    def _dispatch(self, commands: list[Command], workers: WorkerSet) -> None:
        batches: defaultdict[Address, list[Message]] = defaultdict(list)
        deliveries: list[Deliver] = []
        for command in commands:
            match command:
                case Send():
                    batches[command.to].append(command.message)
                case SetTimer():
                    self.mailbox.set_timer(command)
                case Restart():
                    workers.restart(command.worker, command.rank)
                case Deliver():
                    deliveries.append(command)
                case _:
                    raise AssertionError(f"not a command for a session loop: {command}")
        for worker, messages in batches.items():
            workers.send(worker, messages)
        if self._on_turn:
            self._on_turn(deliveries)
