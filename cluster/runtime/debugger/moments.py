"""Numbers the moments at which an engine asks for something, so that a second run can stop at one.

A check sees a command only after the engine's call has returned, or later still if a stream held it back.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from cluster.protocol.commands import Command, Forward, Send, Zero
from cluster.protocol.events import ComputeDone
from cluster.protocol.ids import Address
from cluster.protocol.messages import Found, Message
from cluster.protocol.outbox import Outbox
from cluster.protocol.results import Violation
from cluster.standins.device.streams import Stream, StreamWork
from cluster.standins.patching import after, around
from cluster.worker.monitor import Monitor
from cluster.worker.worker import Worker


class Moments:
    """It watches for the rest of the process. `on_moment` is called inside the engine's call."""

    def __init__(self, on_moment: Callable[[int], None]) -> None:
        self.of_violation: dict[str, int] = {}  # by its message
        self._on_moment, self._count = on_moment, 0
        self._queued_at: int | None = None  # of the stream's work that is starting
        self._of_command: dict[int, tuple[int, object]] = {}  # by id, with the object so that its id stays
        self._of_step: dict[tuple[Address, int], int] = {}
        after(Outbox, "emit", self._emitted)
        after(Outbox, "send", self._sent)
        around(Stream, "_put", self._queued)
        after(Monitor, "__init__", self._monitored)
        after(Worker, "__init__", self._built)

    def _now(self) -> int:
        if self._queued_at is not None:
            return self._queued_at
        self._count += 1
        self._on_moment(self._count)
        return self._count

    def _emitted(self, _: None, out: Outbox, command: Command) -> None:
        moment = self._now()
        self._of_command[id(command)] = moment, command
        if isinstance(command, Forward):
            self._of_step[out.me, command.op] = moment

    def _sent(self, _: None, out: Outbox, to: Address, message: Message) -> None:
        moment = self._now()
        self._of_command[id(message)] = moment, message
        if isinstance(message, Found):
            self.of_violation.setdefault(message.violation.message, moment)

    def _queued(self, put: Callable[..., None], stream: Stream, work: StreamWork) -> None:
        moment = self._now()

        def start() -> Callable[[], bool]:
            outer, self._queued_at = self._queued_at, moment
            try:
                return work.start()
            finally:
                self._queued_at = outer

        put(stream, work._replace(start=start))

    def _monitored(self, _: None, monitor: Monitor, *__: Any) -> None:
        for check in monitor.checks:
            after(check, "command", self._judged)

    def _judged(self, finding: object, command: Command) -> None:
        origin = self._of_command.get(id(command.message if isinstance(command, Send) else command))
        if origin and isinstance(finding, Violation):
            self.of_violation.setdefault(finding.message, origin[0])

    def _built(self, _: None, worker: Worker, config: object, layout: object, me: Address, *__: Any) -> None:
        after(worker, "compute", partial(self._computed, me))

    def _computed(self, me: Address, done: ComputeDone, op: Zero | Forward) -> None:
        if moment := self._of_step.get((me, op.op)):
            for violation in done.violations:
                self.of_violation.setdefault(violation.message, moment)
