"""What the rig needs of the scheduler under test, whether kvrig's own or another project's."""

from typing import Protocol

from cluster.protocol.commands import Command
from cluster.protocol.events import Event


class Subject(Protocol):
    def handle(self, now_ns: int, *events: Event) -> list[Command]:
        """Take in the events in order, and say what to do next."""

    def holdings(self) -> dict[str, int]:
        """Blocks, pins, leases and slots that are not back. At rest, all must be zero."""

    @property
    def blocks_in_use(self) -> int: ...

    @property
    def has_timers(self) -> bool:
        """Whether it waits for something that may yet time out."""

    @property
    def counters(self) -> dict[str, int]:
        """See `RunResult`. The rig empties this each time it reads it."""
