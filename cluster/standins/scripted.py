"""The host of an exported test. A kernel, a copy or a message ends only when the test says so."""

import json
import tempfile
from collections import deque
from collections.abc import Callable, Collection, Hashable, Sequence
from functools import partial
from itertools import count
from pathlib import Path
from typing import Self

from cluster.standins.device.streams import Streams
from cluster.standins.host import BatchCopy, CallFault, Deliver, Host, Segment
from cluster.standins.python.unread import unread_errors
from cluster.standins.world import World, current, wait_until

TURN_S = 0.01  # how far each `run` and `step` moves the clock, so that threads which poll get on
_QUIET_TURNS = 100  # before time begins to pass
WORLD = World()
ENGINES: list["ScriptedHost"] = []
WRONG: list[str] = []  # each read of a slot that did not hold the request's KV
RACES: list[str] = []  # each pair of operations on the same bytes that nothing ordered
_RUNNING: list["Work"] = []  # in the order that they began
_DELAYS: set[int] = set()  # that have yet to end
_FOLDERS: dict[str, tempfile.TemporaryDirectory[str]] = {}


class Work:
    """A kernel or a copy. `reads` and `writes` are ranges of addresses."""

    def __init__(self, what: str, host: "ScriptedHost", reads: list[range], writes: list[range]) -> None:
        self.what, self.host, self.reads, self.writes = what, host, reads, writes
        self.finish: Callable[[], None] = partial(_RUNNING.remove, self)

    def begin(self) -> None:
        for other in _RUNNING:
            ordered = self in self.host.kernels and other in self.host.kernels
            if not ordered and (self._overwrites(other) or other._overwrites(self)):
                RACES.append(f"nothing orders {self.what} and {other.what}, which use the same block")
        _RUNNING.append(self)

    def _overwrites(self, other: "Work") -> bool:
        used = other.writes + (other.reads if other.host is self.host else [])  # a peer may drop what it read
        return any(one.start < two.stop and two.start < one.stop for one in self.writes for two in used)


class ScriptedCopy(Work, BatchCopy):
    def __init__(self, host: "ScriptedHost", segments: list[Segment]) -> None:
        reads = [range(each.source, each.source + each.size) for each in segments]
        writes = [range(each.target, each.target + each.size) for each in segments]
        super().__init__(f"copy {len(host.copies)}", host, reads, writes)
        self.segments, self.thread, self.ended_ns = segments, current(), 0

    def start(self, may_fail: bool = True) -> Self:
        self.finish = self.end
        self.begin()
        return self

    def start_as_kernel(self) -> None:
        self.host.launch(self, [partial(self._move, ok=True)])

    def unsure(self) -> list[Segment]:
        return [] if self.ok else self.segments[len(self.segments) // 2 :]

    def end(self, ok: bool = True) -> None:
        _RUNNING.remove(self)
        self._move(ok and not self.failing)
        self.host.streams.advance()

    def _move(self, ok: bool) -> None:
        """One that fails has moved half its pieces."""
        for segment in self.segments if ok else self.segments[: len(self.segments) // 2]:
            segment.move()
        self.ok, self.failing, self.ended_ns = ok, not ok, WORLD.now_ns


class ScriptedHost(Host):
    """One engine, with the calls that a test makes on it. Copies and messages are numbered from 0."""

    def __init__(self, name: str) -> None:
        super().__init__(WORLD.process(name))
        self.streams = Streams(self)
        self.kernels: deque[Work] = deque()  # that the compute stream has been given
        self.copies: list[ScriptedCopy] = []
        self._kept: list[object] = []
        self._messages: list[Callable[[], None]] = []
        self._undelivered: list[int] = []
        self._steps_due = 0
        self._faults: list[tuple[str, CallFault]] = []  # with the call that each waits for
        self.process.paused = True  # it runs in its own turns only
        ENGINES.append(self)

    def step(self, times: int = 1) -> None:
        """Lets the engine's loop go round. A step that waits for the device goes on in a later turn."""
        for _ in range(times):
            self._steps_due = min(self._steps_due + 1, 2)
            self.run()

    def run(self) -> None:
        """Runs its threads, and those of any server, until all of them wait."""
        WORLD.advance(WORLD.now_ns - WORLD.lead_ns + round(TURN_S * 1e9))
        self.streams.advance()
        mine = [self.process, *[each for each in WORLD.processes if Host not in each.attached]]
        while True:
            for process in mine:
                process.run(0)
            if not any(process.is_ready for process in mine):
                return

    def finish_kernel(self) -> None:
        if not self.kernels:  # its step may be in a sleep that is too short for the script to skip
            skip(0.01)
            self.run()
        if self.kernels:
            self.kernels[0].finish()

    def finish_copy(self, number: int, ok: bool = True) -> None:
        for copy in self.copies[number : number + 1]:
            if copy in _RUNNING and copy not in self.kernels:
                copy.end(ok)

    def fail_part_of_copy(self, number: int) -> None:
        for copy in self.copies[number : number + 1]:
            copy.failing = True

    def receive(self, number: int) -> None:
        for deliver in self._messages[number : number + 1]:
            self.lose(number)
            deliver()

    def lose(self, number: int) -> None:
        self._undelivered = [each for each in self._undelivered if each != number]

    def receive_all(self) -> None:
        for number in self._undelivered:
            self.receive(number)

    def fault(self, kind: str, call: str, delay: int = 0) -> None:
        """It strikes the engine's next such call. A delay has a number, and lasts until `end_delay`."""
        _DELAYS.add(delay)
        self._faults.append((call, CallFault(kind, partial(wait_until, lambda: delay not in _DELAYS))))

    def kill(self) -> None:
        self.process.kill()
        ENGINES.remove(self)
        _RUNNING[:] = [work for work in _RUNNING if work.host is not self]

    # What an engine's own class gives.

    @staticmethod
    def is_numbered(channel: str, message: bytes) -> bool:
        """Whether a message waits for the test. Any other arrives at once."""
        return True

    def positions(self) -> Collection[Hashable]:
        """Where each request has got to, so that the test can tell when none advances."""
        raise NotImplementedError

    def unended(self) -> Collection[str]:
        raise NotImplementedError

    def holds(self) -> str:
        """What it has yet to give back, if anything."""
        raise NotImplementedError

    # What the stand-ins and the engine's loop call.

    def may_step(self, interrupted: Callable[[], object]) -> bool:
        """Blocks the engine's loop until the test lets it take a step."""
        wait_until(lambda: self._steps_due or interrupted())
        if interrupted():
            return False
        self._steps_due -= 1
        return True

    def launch_on_stream(self, kernel: Work, actions: Sequence[Callable[[], None]]) -> None:
        self.streams.default.launch(partial(self.launch, kernel, actions))

    def launch(self, kernel: Work, actions: Sequence[Callable[[], None]]) -> None:
        def finish() -> None:
            while self.kernels[0] is not kernel:
                self.finish_kernel()
            _RUNNING.remove(self.kernels.popleft())
            for action in actions:
                action()
            self.streams.advance()

        kernel.finish = finish
        self.kernels.append(kernel)
        kernel.begin()

    def end_of_kernels(self) -> Callable[[], bool]:
        last = self.kernels[-1] if self.kernels else None
        return lambda: last not in self.kernels

    def plan_copy(self, sources: Sequence[int], targets: Sequence[int], sizes: Sequence[int]) -> BatchCopy:
        segments = [Segment(*map(int, each)) for each in zip(sources, targets, sizes, strict=True)]
        self.copies.append(ScriptedCopy(self, segments))
        return self.copies[-1]

    def fault_for(self, call: str, target: str, kinds: Collection[str]) -> CallFault | None:
        for place, (name, fault) in enumerate(self._faults):
            if name == call and fault.kind in kinds:
                return self._faults.pop(place)[1]
        return None

    def register(self, address: int, size: int, keep: object = None, shared: bool = False) -> None:
        self._kept.append(keep)

    def send(self, peer: Host, channel: str, message: bytes, deliver: Deliver) -> None:
        assert isinstance(peer, ScriptedHost)
        if self.is_numbered(channel, message):
            peer._undelivered.append(len(peer._messages))
            peer._messages.append(partial(deliver, message))
        else:
            deliver(message)


def model_folder(config: dict[str, object]) -> str:
    """One that holds this `config.json`. Peers compare their models' paths, so there is one for each."""
    text = json.dumps(config)
    if text not in _FOLDERS:
        _FOLDERS[text] = tempfile.TemporaryDirectory()
        Path(_FOLDERS[text].name, "config.json").write_text(text)
    return _FOLDERS[text].name


def end_delay(number: int) -> None:
    _DELAYS.discard(number)


def skip(seconds: float) -> None:
    WORLD.skip_to(WORLD.now_ns + round(seconds * 1e9))


def run_until(done: Callable[[], object], wait_s: int = 600, in_order: bool = False) -> None:
    """Everything goes through, and time passes once no request advances. Of two operations that nothing
    orders, the later ends first, unless they end `in_order` and slowly."""
    seen, quiet = set[Hashable](), 0
    for turn in count():
        if done() or quiet >= _QUIET_TURNS + wait_s // 5:
            return
        _DELAYS.clear()
        for work in _RUNNING[: turn % 3 == 2] if in_order else _RUNNING[::-1]:
            if work in _RUNNING:
                work.finish()
        for engine in ENGINES:
            engine.receive_all()
            engine.step()
        now = {(engine, position) for engine in ENGINES for position in engine.positions()}
        seen, quiet = seen | now, quiet + 1 if now <= seen else 0
        skip(5 * (quiet > _QUIET_TURNS))


def run_to_end(wait_s: int = 600, in_order: bool = False) -> None:
    run_until(
        lambda: not (_RUNNING or any(each.unended() or each.holds() for each in ENGINES)), wait_s, in_order
    )
    for error in [error for engine in ENGINES for error in unread_errors(engine.process)]:
        raise error
    assert not WRONG, "the KV cache is corrupted:\n" + "\n".join(WRONG[:20])
    hung = sorted(name for engine in ENGINES for name in engine.unended())
    assert not hung, f"the engines never come to rest: {hung} never end"


def assert_at_rest() -> None:
    held = [f"{engine.process.name} holds {engine.holds()}" for engine in ENGINES if engine.holds()]
    assert not held, f"the engines never come to rest: {'; '.join(held)}"


def assert_no_race() -> None:
    assert not RACES, "the KV cache is corrupted in one order:\n" + "\n".join(RACES[:20])
