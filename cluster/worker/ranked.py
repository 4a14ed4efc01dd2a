"""A worker in a run with tensor-parallel ranks. Its operations go out as parts, and come back as parts."""

from msgspec.structs import replace

from cluster.check.ranks import RankCheck
from cluster.engine.ranks.group import RankGroup
from cluster.parts import parts_for
from cluster.protocol.commands import EVERY_RANK, Command, Copy, Forward, Hold, Zero
from cluster.protocol.config import Config
from cluster.protocol.device import Device
from cluster.protocol.events import ComputeDone, CopyDone, Event
from cluster.protocol.ids import Address, Role
from cluster.protocol.layout import Layout
from cluster.protocol.ranks import OnRanks, RankDone, RankOp
from cluster.worker.monitor import Tap
from cluster.worker.rank_executor import RankExecutor
from cluster.worker.worker import Worker


class RankedWorker(Worker):
    """`device` and `compute` are rank 0's. Even a worker of one rank needs this to reach a peer's ranks."""

    def __init__(
        self, config: Config, layout: Layout, me: Address, role: Role, device: Device, tap: Tap | None = None
    ) -> None:
        super().__init__(config, layout, me, role, device, tap)
        self._ranks = config.ranks.of(role)
        self._group = parts_for(config)[RankGroup](config, layout, me)
        self._check = RankCheck(self._ranks)
        self._first = RankExecutor(layout, device, config.checks, 0, self._ranks)
        self._doomed: set[int] = set()  # parts that a fault makes fail

    def compute(self, op: Zero | Forward) -> ComputeDone:
        return self._first.compute(op)

    def handle(self, now_ns: int, *events: Event) -> list[Command]:
        commands: list[Command] = []
        passed: list[Event] = []
        for event in events:
            if not isinstance(event, RankDone):
                passed.append(event)
            elif not self._halted:
                self._gather(now_ns, self._with_faults(event), passed, commands)
        stopped = False
        for command in super().handle(now_ns, *passed):
            if isinstance(command, Hold):
                ranks = range(self._ranks) if command.rank is None else [command.rank]
                commands.append(OnRanks(tuple([RankOp(-1, rank, command) for rank in ranks])))
            elif not isinstance(command, (Forward, Zero, Copy)):
                commands.append(command)
            elif not stopped:
                parts = self._group.spread(command)
                if violation := self._check.issued(command, parts):
                    commands += self._found([violation], final=True)
                    stopped = True
                else:
                    commands.append(OnRanks(tuple(map(self._doom, parts))))
        return commands

    def _gather(self, now_ns: int, event: RankDone, passed: list[Event], commands: list[Command]) -> None:
        if isinstance(event.done, ComputeDone) and event.done.violations:
            commands += self._found(event.done.violations, final=not event.done.results)
            event = replace(event, done=replace(event.done, violations=()))
        done = self._group.part_ended(now_ns, event)
        if violation := self._check.ended(event, done):
            commands += self._found([violation], final=True)
        elif done:
            passed.append(done)

    def _doom(self, part: RankOp) -> RankOp:
        """A part that is to fail moves nothing, and keeps its place on the lane."""
        copy = part.op
        if not isinstance(copy, Copy) or copy.fails_on not in (EVERY_RANK, copy.target.rank):
            return part
        self._doomed.add(part.part)
        return replace(part, op=replace(copy, source_blocks=(), target_blocks=()))

    def _with_faults(self, event: RankDone) -> RankDone:
        done = event.done
        if isinstance(done, CopyDone) and event.part in self._doomed:
            self._doomed.remove(event.part)
            done = replace(done, ok=False)
        if self._faults and (skew_ns := self._faults.rank_skews_ns.get(event.rank)):
            done = replace(done, started_ns=done.started_ns + skew_ns, ended_ns=done.ended_ns + skew_ns)
        return event if done is event.done else replace(event, done=done)
