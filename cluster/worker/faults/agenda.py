"""What the faults have yet to do: events that wait for the node, timers, and commands for the runtime."""

from collections import deque
from collections.abc import Callable

from msgspec import Struct

from cluster.protocol.commands import Command, Send, SetTimer
from cluster.protocol.events import Event, TimerFired
from cluster.protocol.ids import DRIVER
from cluster.protocol.messages import Fired


class Due(Struct, frozen=True):
    """The token of a fault's own timer."""

    action: Callable[[], None]
    through_pause: bool = False


class Agenda:
    def __init__(self) -> None:
        self.inbox: deque[Event] = deque()
        self.commands: list[Command] = []
        self.timers = 0

    def emit(self, command: Command) -> None:
        self.commands.append(command)

    def fired(self, index: int, request: int) -> None:
        self.emit(Send(DRIVER, Fired(index, request)))

    def busy_for(self, duration_ns: int) -> None:
        """So that no hang is reported while a fault holds something back."""
        if duration_ns > 0:
            self.later(duration_ns, lambda: None)

    def later(self, delay_ns: int, action: Callable[[], None], through_pause: bool = False) -> None:
        self.timers += 1
        if delay_ns or through_pause:
            self.emit(SetTimer(delay_ns, Due(action, through_pause)))
        else:
            self.inbox.appendleft(TimerFired(Due(action)))
