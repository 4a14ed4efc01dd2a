"""Records what the workers of a simulated run hear and say."""

from collections.abc import Sequence
from functools import cached_property

from msgspec.structs import replace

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
from cluster.protocol.results import Violation
from cluster.search.steps import Step, StepReader


class Trace:
    """Recording is cheap; the steps are worked out only when asked for. It ends at the first violation,
    unless the run goes on."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._log: list[tuple[int, Address, Sequence[object]]] = []
        self._turn: list[Sequence[object]] = []
        self._over = False
        self.now_ns = 0
        self.struck_calls: set[tuple[int, str]] = set()  # into a library or a socket, by fault
        self._found_at: dict[Violation, int] = {}  # how long the log was

    def tap(self, items: Sequence[Event] | Sequence[Command]) -> None:
        """What a node hears or says, inside the fault gates."""
        self._turn.append(items)

    def hear(self, now_ns: int, who: Address, events: Sequence[Event], commands: list[Command]) -> None:
        """The end of a worker's or the driver's turn, outside the gates."""
        turn, self._turn = self._turn, []
        if self._over:
            return
        self.now_ns = now_ns
        sent = [command.message for command in commands if type(command) is Send]
        if who == DRIVER:
            self._log += [(now_ns, lost.worker, [lost]) for lost in events if isinstance(lost, WorkerLost)]
        elif fired := [message for message in sent if type(message) is Fired]:
            self._log.append((now_ns, who, fired))  # a cause goes before its effects
            self.struck_calls.update((each.index, each.call) for each in fired if each.call)
        self._log += [(now_ns, who, items) for items in turn]
        if found := [message.violation for message in sent if type(message) is Found]:
            self.note(found)
            self._over = self._config.on_violation == "stop"

    def note(self, violations: Sequence[Violation]) -> None:
        for violation in violations:
            self._found_at.setdefault(_as_found(violation), len(self._log))

    @cached_property
    def steps(self) -> list[Step]:
        return self._read(len(self._log))

    def steps_before(self, violation: Violation) -> list[Step]:
        length = self._found_at.get(_as_found(violation), len(self._log))
        return self.steps if length == len(self._log) else self._read(length)

    def _read(self, length: int) -> list[Step]:
        reader = StepReader(self._config)
        for now_ns, who, items in self._log[:length]:
            reader.read(now_ns, who, items)
        return reader.steps


def _as_found(violation: Violation) -> Violation:
    """Without the owner and the note, which the driver adds when the run has ended."""
    return replace(violation, kv_of=None, note="")
