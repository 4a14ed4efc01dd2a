"""Collects what one turn of a node produces, and numbers its operations."""

from collections import Counter

from cluster.protocol.commands import Command, Send, SetTimer
from cluster.protocol.config import Config
from cluster.protocol.ids import DRIVER, Address, TransferId
from cluster.protocol.messages import Message, Output, Outputs

TICK = "tick"
HEARTBEATS_PER_LEASE = 6
_LONGEST_TICK_NS = 200_000_000


class Outbox:
    """Waits are counted in ticks of a local timer, never read off a clock, so skew cannot touch them."""

    def __init__(self, config: Config, me: Address) -> None:
        self.me = me
        self.now_ns = 0  # for measurements only
        self.checked = config.checks  # whether anyone reads what is published and served
        self.counters: Counter[str] = Counter()
        self.outputs: list[Output] = []
        self.tick_ns = min(config.transfer.lease_ns // HEARTBEATS_PER_LEASE, _LONGEST_TICK_NS)
        self.lease_ticks = -(-config.transfer.lease_ns // self.tick_ns)
        self.ticking = False
        self._commands: list[Command] = []
        self._ops = 0
        self._transfers = 0

    def emit(self, command: Command) -> None:
        self._commands.append(command)

    def send(self, to: Address, message: Message) -> None:
        self._commands.append(Send(to, message))

    def mark(self, branch: str) -> None:
        """Count a rare branch. The test suite fails if the search never reaches one."""
        self.counters[f"mark.{branch}"] += 1

    def want_tick(self) -> None:
        if not self.ticking:
            self.ticking = True
            self._commands.append(SetTimer(self.tick_ns, TICK))

    def next_op(self) -> int:
        self._ops += 1
        return self._ops

    def next_transfer(self) -> TransferId:
        self._transfers += 1
        return TransferId(self.me, self._transfers)

    def drain(self) -> list[Command]:
        if self.outputs:
            self.send(DRIVER, Outputs(tuple(self.outputs)))
            self.outputs.clear()
        commands, self._commands = self._commands, []
        return commands
