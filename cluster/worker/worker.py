"""A whole worker, as both runtimes run it: faults, then the monitor, then the node."""

from collections.abc import Sequence

from msgspec.structs import replace

from cluster.protocol.commands import (
    Command,
    Copy,
    Forward,
    LoadEnded,
    PeerWrite,
    Poll,
    Preempted,
    Send,
    Zero,
)
from cluster.protocol.config import Config
from cluster.protocol.device import Device
from cluster.protocol.events import ComputeDone, CopyDone, Event, Received
from cluster.protocol.ids import DRIVER, Address, Role
from cluster.protocol.layout import Layout
from cluster.protocol.messages import CopyFailed, Probe, Report
from cluster.protocol.results import MAX_SPANS, Violation
from cluster.protocol.subject import OwnsDevice
from cluster.subjects.registry import subject_for
from cluster.worker.executor import Executor
from cluster.worker.faults.injector import FaultInjector
from cluster.worker.monitor import Monitor, Tap
from cluster.worker.timeline import Timeline

_NOT_FOR_THE_RUNTIME = frozenset([Preempted, Poll, LoadEnded, PeerWrite])


class Worker:
    """One thread calls `handle`, and one calls `compute`. They share nothing."""

    def __init__(
        self, config: Config, layout: Layout, me: Address, role: Role, device: Device, tap: Tap | None = None
    ) -> None:
        subject = self._subject = subject_for(config)
        config, layout = subject.as_seen_by(role, config, layout)
        self.node = subject.build(config, layout, me, role)
        if tap:
            subject.narrate(self.node)
        self._me = me
        self._device = device = self.node.device if isinstance(self.node, OwnsDevice) else device
        contract = subject.contract(config)
        self._executor = Executor(layout, device, config.checks, contract.unzeroed)
        self._monitor = Monitor(self.node, config, layout, me, contract, tap)
        self._faults = FaultInjector(config, role, self._monitor.handle) if config.faults else None
        workers = config.workers
        self._timeline = Timeline(me, MAX_SPANS // (workers.prefill + workers.decode + workers.colocated))
        self._preemptions = 0
        self._halted = False  # by a violation: nothing after it can be trusted
        self._goes_on = config.on_violation == "continue"
        self._misread: set[int | None] = set()  # requests that it has gone on with

    def handle(self, now_ns: int, *events: Event) -> list[Command]:
        commands: list[Command] = []
        passed: list[Event] = []
        probes: list[Probe] = []
        for event in events:
            if isinstance(event, (ComputeDone, CopyDone)):
                commands += self._ended(event)
            elif isinstance(event, Received) and isinstance(event.message, Probe):
                probes.append(event.message)
                continue
            passed.append(event)
        faults = self._faults
        if passed and not self._halted and not (faults and faults.dead):
            for command in (faults or self._monitor).handle(now_ns, passed):
                if isinstance(command, (Forward, Zero, Copy)):
                    self._timeline.began(command)
                elif type(command) in _NOT_FOR_THE_RUNTIME:
                    self._preemptions += isinstance(command, Preempted)
                    continue
                commands.append(command)
            if faults and faults.dead:
                commands.insert(0, Send(DRIVER, self.last_report()))
        commands += [Send(DRIVER, self._report(probe)) for probe in probes]
        return commands

    def last_report(self) -> Report:
        """Of a worker that dies, or its counters would die with it. Its node is asked nothing else."""
        return Report(
            number=0, busy=True, timers=False, operations=0, computed_tokens=0, holdings={},
            counters=self._take_counters(), spans=tuple(self._timeline.spans),
            busy_ns=self._timeline.take_busy_ns(),
        )  # fmt: skip

    def compute(self, op: Zero | Forward) -> ComputeDone:
        if isinstance(op, Forward):
            return self._executor.forward(op)
        self._device.zero(op.blocks)
        return ComputeDone(op.op)

    def _ended(self, done: ComputeDone | CopyDone) -> list[Command]:
        op = self._timeline.ended(done, self.node.blocks_in_use)
        if isinstance(done, CopyDone):
            if done.ok or not isinstance(op, Copy) or op.fails_on is not None:
                return []
            peer = op.target.owner if op.source.owner == self._me else op.source.owner
            outage_ns = done.ended_ns - done.started_ns if done.link_down else None
            return [Send(DRIVER, CopyFailed(op.transfer, op.request, peer, outage_ns))]
        violations = done.violations
        if violations and isinstance(node := self.node, OwnsDevice):
            violations = tuple(each for each in violations if not node.discards(done.op, each.block))
        return self._found(violations, final=not done.results) if violations else []

    def _found(self, violations: Sequence[Violation], final: bool) -> list[Command]:
        """A request that has read wrong KV reads it in every step, so only the first time is reported."""
        if self._halted:
            return []
        self._halted = final or not self._goes_on
        fresh = [found for found in violations if final or found.request not in self._misread]
        self._misread.update([found.request for found in fresh])
        return [self._monitor.report(violation, final) for violation in fresh]

    def _report(self, probe: Probe) -> Report:
        timeline, node = self._timeline, self.node
        report = Report(
            number=probe.number,
            busy=bool(timeline.running) or bool(self._faults and self._faults.busy),
            timers=node.has_timers,
            operations=timeline.operations,
            computed_tokens=timeline.computed_tokens,
            holdings=dict(node.holdings()),
            counters=self._take_counters(),
            spans=tuple(timeline.spans),
            busy_ns=timeline.take_busy_ns(),
            running=timeline.take_running_requests(),
        )
        timeline.spans.clear()
        if not probe.explain:
            return report
        owners = [(block, self._monitor.race.owner(block)) for block in self._subject.held_blocks(node)]
        return replace(
            report,
            waits=tuple(self._subject.waits(node).items()),
            owners=tuple([(block, request) for block, request in owners if request is not None]),
        )

    def _take_counters(self) -> dict[str, int]:
        counters = dict(self.node.counters, preemptions=self._preemptions)
        self.node.counters.clear()
        self._preemptions = 0
        return counters
