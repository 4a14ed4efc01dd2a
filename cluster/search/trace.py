"""Records what the workers of a simulated run hear and say."""

from collections.abc import Sequence
from functools import cached_property

from cluster.protocol.commands import (
    Command,
    Send,
)
from cluster.protocol.config import Config
from cluster.protocol.events import Event, WorkerLost
from cluster.protocol.ids import DRIVER, Address
from cluster.protocol.messages import (
    Fired,
    Found,
)
from cluster.search.steps import Step, StepReader


class Trace:
    """Recording is cheap; the steps are worked out only when asked for. It ends at the first violation."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._log: list[tuple[int, Address, Sequence[object]]] = []
        self._turn: list[Sequence[object]] = []
        self._over = False

    def tap(self, items: Sequence[Event] | Sequence[Command]) -> None:
        """What a node hears or says, inside the fault gates."""
        self._turn.append(items)

    def hear(self, now_ns: int, who: Address, events: Sequence[Event], commands: list[Command]) -> None:
        """The end of a worker's or the driver's turn, outside the gates."""
        turn, self._turn = self._turn, []
        if self._over:
            return
        sent = [command.message for command in commands if type(command) is Send]
        if who == DRIVER:
            self._log += [(now_ns, lost.worker, [lost]) for lost in events if isinstance(lost, WorkerLost)]
        elif fired := [message for message in sent if type(message) is Fired]:
            self._log.append((now_ns, who, fired))  # a cause goes before its effects
        self._log += [(now_ns, who, items) for items in turn]
        self._over = any(type(message) is Found for message in sent)

    @cached_property
    def steps(self) -> list[Step]:
        reader = StepReader(self._config)
        for now_ns, who, items in self._log:
            reader.read(now_ns, who, items)
        return reader.steps
