"""The monitor: shows a node's events and commands to the checkers that judge a single worker."""

import logging
from collections.abc import Callable, Sequence
from typing import Protocol

from msgspec.structs import replace

from cluster.check.caches import CacheCheck
from cluster.check.completion import CompletionCheck
from cluster.check.hand_offs import HandOffCheck
from cluster.check.leases import LeaseCheck
from cluster.check.publish import PublishCheck
from cluster.check.race import RaceCheck
from cluster.protocol.commands import (
    Command,
    Copy,
    Evicted,
    Forward,
    Freed,
    LoadEnded,
    PeerWrite,
    Poll,
    Preempted,
    Send,
    SetTimer,
    Stray,
    Zero,
)
from cluster.protocol.config import Config
from cluster.protocol.events import Event
from cluster.protocol.ids import DRIVER, Address
from cluster.protocol.layout import Layout
from cluster.protocol.messages import Anomaly, Found, Message
from cluster.protocol.results import Violation
from cluster.protocol.subject import Contract, WorkerNode

log = logging.getLogger("kvrig")
log.addHandler(logging.NullHandler())

_PASSED_ON = frozenset([Zero, Forward, Copy, Send, SetTimer, Poll, LoadEnded, PeerWrite, Preempted])
_FOR_STORIES = frozenset([Freed, Evicted])


class WorkerCheck(Protocol):
    def event(self, event: Event) -> None: ...

    def command(self, command: Command) -> Violation | Anomaly | None: ...


Tap = Callable[[Sequence[Event] | Sequence[Command]], None]
"""Is shown a node's events, and then its commands."""


class Monitor:
    def __init__(
        self,
        node: WorkerNode,
        config: Config,
        layout: Layout,
        me: Address,
        contract: Contract,
        tap: Tap | None = None,
    ) -> None:
        self._node, self._me, self._tap = node, me, tap
        self.race = RaceCheck(
            layout, me, copies_by_rank=config.has_ranks and not contract.ranks_share_operations
        )
        self._checks: list[WorkerCheck] = []
        self._leases: LeaseCheck | None = None
        self._hand_offs: HandOffCheck | None = None
        if not config.checks:
            return
        if contract.shows_caches:  # under `capture_experts` a hit is cut to the rows that are stored
            self._checks.append(CacheCheck(layout, me, expects_reuse=not config.capture_experts))
        if config.capture_experts or not contract.shows_caches:
            self._checks.append(PublishCheck(layout))
        self._checks += [self.race, CompletionCheck()]
        if contract.hands_off_prompts and not config.workers.colocated:
            self._hand_offs = HandOffCheck(layout)
        if contract.shows_leases and config.transfer.mode == "pull" and not config.workers.colocated:
            self._leases = LeaseCheck(config.transfer.lease_ns)

    @property
    def checks(self) -> list[WorkerCheck | LeaseCheck]:
        """Each that judges commands."""
        return [*self._checks, *filter(None, [self._leases])]

    def handle(self, now_ns: int, events: Sequence[Event], skew_ns: int = 0) -> list[Command]:
        """The node's commands, less those that only tell the checkers something."""
        commands: list[Command] = []
        if self._leases and (overdue := self._leases.turn(now_ns)):
            commands.append(self.report(overdue))
        for event in events:
            for check in self._checks:
                check.event(event)
            if self._hand_offs:
                self._hand_offs.event(event)
            if self._leases:
                commands += map(self.report, self._leases.event(event))
        if self._tap:
            self._tap(events)
        issued = self._node.handle(now_ns + skew_ns, *events)
        if self._tap:
            self._tap(issued)
        for command in issued:
            if type(command) in _FOR_STORIES:
                continue
            for check in self._checks:
                if finding := check.command(command):
                    commands.append(self.report(finding))
            if self._hand_offs:
                commands += map(self.report, self._hand_offs.command(command))
            if self._leases and (finding := self._leases.command(command)):
                commands.append(self.report(finding))
            if type(command) in _PASSED_ON:
                commands.append(command)
            elif isinstance(command, Stray):
                log.warning(
                    "%s skipped a stray %s completion for %s", self._me, command.side, command.transfer
                )
        return commands

    def report(self, finding: Violation | Anomaly, final: bool = False) -> Send:
        message: Message
        if isinstance(finding, Violation):
            history = finding.history if finding.block is None else self.race.history(finding.block)
            message = Found(replace(finding, worker=self._me.name, history=history), final)
        else:
            message = finding
        return Send(DRIVER, message)
