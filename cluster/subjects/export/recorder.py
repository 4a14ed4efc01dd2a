"""Replays a scenario, and writes down what the simulator decided as the lines of a test."""

import inspect
import sys
import traceback
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

from cluster import standins
from cluster.protocol.commands import Command, Send
from cluster.protocol.events import ComputeDone, Event
from cluster.protocol.ids import Address
from cluster.protocol.messages import Found
from cluster.protocol.subject import Replay
from cluster.standins.host import CallFault, Deliver
from cluster.standins.install import LIBRARIES, NETWORK, PYTHON
from cluster.standins.patching import watching
from cluster.standins.scripted import TURN_S, ScriptedHost
from cluster.subjects.export.tracing import lines_run
from cluster.subjects.hosted.copies import PlannedCopy
from cluster.subjects.hosted.host import SimHost
from cluster.subjects.hosted.node import HostedNode

_SHORTEST_SKIP_S = 1  # on the engine's clock. Its timeouts are far longer


class BlockEvent(NamedTuple):
    what: str
    calls: list[str]  # the engine's stack, innermost first
    line: int  # of the test, so far
    at_ns: int
    owner: Any = None  # the attempt that it was allocated to
    entry: int = 0  # in that owner's table


def variable(worker: Address) -> str:
    name = worker.name.removesuffix("-0").replace("-", "_")
    return f"{name}_restart_{worker.incarnation}" if worker.incarnation else name


def reports_violation(commands: Iterable[Command]) -> bool:
    return any(isinstance(each, Send) and isinstance(each.message, Found) for each in commands)


class Recorder:
    """It follows kernels, copies, messages and time. A subclass follows what is asked of its engine."""

    package: str
    engine_class: type[ScriptedHost]

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.constants: dict[str, Any] = {}
        self.alive: dict[str, str] = {}  # the variable of each engine that is, by worker
        self.blocks: defaultdict[tuple[str, int], list[BlockEvent]] = defaultdict(list)  # by worker and block
        self.sources: dict[tuple[str, int], tuple[str, int]] = {}  # of the last hand-off into each of those
        self._copies: dict[PlannedCopy, tuple[Address, int]] = {}  # that have yet to end, with their numbers
        self._counts: Counter[tuple[str, Address]] = Counter()
        self._lines_run: dict[str, set[int]] = {}
        self._clock_s, self._now_ns, self._over = 0.0, 0, False
        self._turn_line = self._delays = (
            0  # where the latest turn begins, and how many delays there have been
        )

    def built(self, node: Any) -> str:
        """Begins to follow a new engine. Returns the call that builds it in the test."""
        raise NotImplementedError

    def record(self, replay: Replay) -> None:
        watchers: dict[tuple[type, str], Callable[..., Any]] = {
            (HostedNode, "start"): self._start,
            (HostedNode, "event"): self._event,
            (HostedNode, "run_engine"): self._run_engine,
            (HostedNode, "kill"): self._kill,
            (SimHost, "send"): self._send,
            (SimHost, "plan_copy"): self._plan_copy,
            (SimHost, "fault_for"): self._fault_for,
            (SimHost, "skew_clock"): self._skew_clock,
            (PlannedCopy, "settle"): self._settle,
        }
        with watching(watchers):
            self._lines_run = lines_run(partial(replay, self._turn_ended), Path(standins.__file__).parent)

    def ran(self, function: Callable[..., Any]) -> bool:
        """Of a function of the stand-ins."""
        lines, first = inspect.getsourcelines(function)
        return not self._lines_run.get(inspect.getfile(function), set()).isdisjoint(
            range(first, first + len(lines))
        )

    def installers(self) -> list[Callable[[], None]]:
        """Those of the stand-ins that the replay called."""
        every = (*PYTHON, *NETWORK, *LIBRARIES)
        return [each for each in every if inspect.getfile(inspect.unwrap(each)) in self._lines_run]

    def say(self, worker: Address, call: str) -> None:
        if not self._over:
            self.lines.append(f"{variable(worker)}.{call}")

    def note(self, worker: str, blocks: Iterable[int], what: str) -> None:
        home = Path(import_module(self.package).__file__ or "").parent
        places = [(frame.f_code, line) for frame, line in traceback.walk_stack(sys._getframe())]
        calls = [
            f"`{Path(code.co_filename).relative_to(home.parent)}:{line}` in `{code.co_name}`"
            for code, line in places
            if Path(code.co_filename).is_relative_to(home)
            and code.co_name.isidentifier()
            and code.co_name != "wrapper"
        ]
        for block in () if self._over else blocks:
            self.blocks[worker, block].append(BlockEvent(what, calls, len(self.lines), self._now_ns))

    def _turn_ended(
        self, now_ns: int, who: Address, events: Sequence[Event], commands: list[Command]
    ) -> None:
        """What comes after a violation may be the lucky order."""
        self._over |= reports_violation(commands)

    def _start(self, real: Any, node: HostedNode, *arguments: Any) -> None:
        real(node, *arguments)
        if node.config.thread_order and not self.lines:
            self.lines.append(f"WORLD.thread_order = {node.config.thread_order}")
        if not self._over:
            name = self.alive[node.out.me.name] = variable(node.out.me)
            self.lines.append(f"{name} = {self.built(node)}")

    def _kill(self, real: Any, node: HostedNode) -> None:
        real(node)
        if not self._over and self.alive.pop(node.out.me.name, ""):
            self.say(node.out.me, "kill()")

    def _event(self, real: Any, node: HostedNode, event: Event) -> None:
        self._now_ns = node.out.now_ns
        gap_s = round(node.out.now_ns * node.speed / 1e9 - self._clock_s, 1)
        if gap_s >= _SHORTEST_SKIP_S and not self._over:
            self.lines.append(f"skip({gap_s})")
            self._clock_s += gap_s
        if isinstance(event, ComputeDone):
            self.say(node.out.me, "finish_kernel()")
        real(node, event)

    def _run_engine(self, real: Any, node: HostedNode) -> None:
        def progress() -> object:
            return (
                len(self.lines),
                self._counts.total(),
                [each.wakings for each in node.host.process.world.processes],
            )

        self._turn_line = len(self.lines)
        self.say(node.out.me, "run()")
        before = progress()
        real(node)
        if progress() == before and not self._over:  # its threads only polled
            self.lines.pop()
        else:
            self._clock_s += TURN_S

    def _before_turn(self, line: str) -> None:
        """For what the test must have set up by the time that the threads run."""
        if not self._over:
            self.lines.insert(self._turn_line, line)
            self._turn_line += 1

    def _fault_for(self, real: Any, host: SimHost, call: str, *more: Any) -> CallFault | None:
        fault: CallFault | None = real(host, call, *more)
        if fault is None:
            return None
        self._delays += (slow := fault.kind.endswith("_delay"))
        number = self._delays
        self._before_turn(
            f"{variable(host.out.me)}.fault({fault.kind!r}, {call!r}{f', delay={number}' * slow})"
        )

        def wait() -> None:
            fault.wait()
            self._before_turn(f"end_delay({number})")

        return CallFault(fault.kind, wait)

    def _skew_clock(self, real: Any, host: SimHost, seconds: float, rank: int | None) -> None:
        self.say(host.out.me, f"skew_clock({seconds}{f', {rank=}' * (rank is not None)})")
        real(host, seconds, rank)

    def _number(self, what: str, worker: Address) -> int:
        self._counts[what, worker] += 1
        return self._counts[what, worker] - 1

    def _send(
        self, real: Any, host: SimHost, peer: SimHost, channel: str, message: bytes, deliver: Deliver
    ) -> None:
        if not self.engine_class.is_numbered(channel, message):
            real(host, peer, channel, message, deliver)
            return
        number = self._number("message", peer.out.me)

        def delivered(text: bytes) -> None:
            self.say(peer.out.me, f"receive({number})")
            deliver(text)

        real(host, peer, channel, message, delivered)

    def _plan_copy(self, real: Any, host: SimHost, *segments: Any) -> PlannedCopy:
        batch: PlannedCopy = real(host, *segments)
        self._copies[batch] = host.out.me, self._number("copy", host.out.me)
        for job in batch.jobs:
            source, target = (
                end.owner.name if end.tier == "pool" else "" for end in (job.source, job.target)
            )
            self.note(source, job.source_blocks if source else (), "read by a copy")
            self.note(target, job.target_blocks if target else (), "written by a copy")
            for read, written in (
                zip(job.source_blocks, job.target_blocks, strict=True) if source and target else ()
            ):
                self.sources[target, written] = source, read
        return batch

    def _settle(self, real: Any, batch: PlannedCopy) -> None:
        if batch in self._copies and all(job.ok is not None for job in batch.jobs):
            worker, number = self._copies.pop(batch)
            self.say(
                worker, f"finish_copy({number}{'' if all(job.ok for job in batch.jobs) else ', ok=False'})"
            )
        elif batch in self._copies and not batch.failing and any(job.ok is False for job in batch.jobs):
            worker, number = self._copies[batch]
            self.say(worker, f"fail_part_of_copy({number})")
        real(batch)
