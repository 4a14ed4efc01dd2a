"""Simulated processes and their threads, which take turns on one real thread in virtual time.

A thread runs until it blocks, and threads are tried in the order they were started, so a run repeats.
With a `thread_order`, they are tried by seeded priorities, and one that wakes a higher one gives way to it.
"""

from __future__ import annotations

import math
import operator
import os
import random
import threading
import zlib
from collections.abc import Callable, Iterator, MutableMapping
from contextlib import contextmanager, suppress
from functools import cache, partial
from typing import Any, NoReturn, TypeVar

from greenlet import GreenletExit, getcurrent, greenlet

from cluster.standins.errors import EngineFault, SimulatorError
from cluster.standins.thread_state import set_aside

T = TypeVar("T")

_PROMPT_POLLS = 3  # a thread that has timed out more often in a row is a poller
_MOST_SLACK_NS = 1_000_000_000
_POLLS_BEFORE_YIELD = 5000
_POLLS_BEFORE_YIELDING_AGAIN = 100
_SPIN_S = 0.0001
_LONGEST_CALL_NS = 3600 * 1_000_000_000
_UNWIND_ATTEMPTS = 20
_ABSENT = object()
# Each error of torch's walks up 65 frames of the native stack. Above a greenlet's first frame lies whatever
# others have left there, and walking into that can crash the process. So a thread starts 65 calls down.
_CALL: Any = operator.call
_FAR_DOWN = partial(_CALL, *[_CALL] * 65)


class ProcessEnded(BaseException):
    """A thread tried to end a process. Only its simulated one dies, and no `except Exception` saves it."""


class Rank:
    """Those threads of a worker that would be a process of their own. They have their own values of some
    globals, and a thread that one of them starts is the rank's too."""

    def __init__(self, number: int) -> None:
        self.number = number
        self.attached: dict[type, Any] = {}
        self.skew_ns = 0  # of its wall clock, over the worker's
        self.random: random.Random | None = None  # for the `random` module, if ranks are seeded alike
        self.globals: list[list[Any]] = []  # as in `Process`

    def own(self, module: object, key: str, initial: object) -> None:
        others = [each for each in self.globals if each[0] is not vars(module) or each[1] != key]
        self.globals = [*others, [vars(module), key, initial]]


class SimThread(greenlet):
    def __init__(self, process: Process, body: Callable[[], object], name: str) -> None:
        super().__init__()
        self.process, self.name, self._body = process, name, body
        self.ident = process.world.new_ident()
        starter = current()
        self.rank: Rank | None = starter.rank if starter and starter.process is process else None
        self.handle: threading.Thread | None = None  # what `threading.current_thread()` gives
        self.event_loop: Any = None
        self.priority = process.next_priority()  # of those that are ready, the highest runs first
        self.slices = 0
        self.done, self.simulated = False, True
        self.raised: BaseException | None = None
        self.until: Callable[[], object] | None = lambda: True
        self.deadline_ns: int | None = None
        self.slack_ns = 0  # how long after its deadline a poller may be left asleep
        self.polls_left = _POLLS_BEFORE_YIELD
        self._timeout_ns: int | None = None
        self._timeouts = 0  # in a row
        self._unwinds = 0

    def run(self) -> None:
        try:
            _FAR_DOWN(self._body)
        except GreenletExit:
            pass
        except (ProcessEnded, SystemExit) as ended:
            self.raised = _cause_of(ended)
        except BaseException as error:
            self.raised = error
        finally:
            self.done = True
            del self._body

    def is_ready(self, now_ns: int) -> bool:
        if self.deadline_ns is not None and self.deadline_ns <= now_ns:
            return True
        return self.until is not None and bool(self.until())

    def wait(self, until: Callable[[], object] | None, timeout_s: float | None, exact: bool) -> bool:
        if self.process.world.closed:
            self._unwind()
        self.until, self.deadline_ns, self.slack_ns = until, None, 0
        if timeout_s is not None and timeout_s < math.inf:
            timeout_ns = max(1000, math.ceil(timeout_s * 1e6) * 1000)
            self.deadline_ns = self.process.world.now_ns + timeout_ns
            self._back_off(timeout_ns, exact)
        self._switch_out()
        if self.process.world.closed:
            self._unwind()
        self.polls_left = _POLLS_BEFORE_YIELD
        met = until is not None and bool(until())
        self.process.wakings += met
        self._timeouts = 0 if met else self._timeouts + 1
        return met

    def give_way(self, woken: Callable[[], object]) -> None:
        """It has made that condition true. A thread of higher priority that waits for it runs now."""
        if any(each.priority > self.priority and each.until == woken for each in self.process.threads):
            self.until, self.deadline_ns = lambda: True, None
            self._switch_out()
            if self.process.world.closed:
                self._unwind()

    def _back_off(self, timeout_ns: int, exact: bool) -> None:
        if exact or self._timeout_ns is None or timeout_ns > 2 * self._timeout_ns:
            self._timeouts = 0
        self._timeout_ns = timeout_ns
        if self._timeouts > _PROMPT_POLLS:
            self.slack_ns = min(_MOST_SLACK_NS, timeout_ns << min(self._timeouts - _PROMPT_POLLS, 20))

    def _switch_out(self) -> None:
        assert self.parent is not None
        set_aside(self.parent.switch)

    def _unwind(self) -> NoReturn:
        self._unwinds += 1
        if self._unwinds > _UNWIND_ATTEMPTS:  # it catches everything, so it is left where it is
            self._switch_out()
        raise GreenletExit


class ClassAttributes:
    """As a mapping that can be written to."""

    def __init__(self, kind: type) -> None:
        self._kind, self.get = kind, vars(kind).get

    def __setitem__(self, key: str, value: object) -> None:
        setattr(self._kind, key, value)

    def __delitem__(self, key: str) -> None:
        delattr(self._kind, key)


_attributes_of = cache(ClassAttributes)


class Process:
    """One incarnation of a worker, or a server beside the workers."""

    def __init__(self, world: World, name: str) -> None:
        self.world, self.name = world, name
        self.alive, self.paused = True, False
        self.attached: dict[type, Any] = {}
        self.random = random.Random(f"{world.seed} {name} {len(world.processes)}")
        self.uptime_ns = (1000 + zlib.crc32(name.encode()) % 100_000) * 10**9  # no two hosts boot together
        self.skew_ns = 0  # of its wall clock
        self.threads: list[SimThread] = []
        self._priorities = random.Random(f"{world.thread_order} {name}")
        self.wakings = 0  # how often one of its threads got what it was waiting for
        self.slices = 0  # how often one of its threads has been given a turn
        self.at_exit: dict[object, Callable[[], None]] = {}  # what the kernel would close for it
        self.ranks: list[Rank] = []
        self.leader = ""  # a process of the same server, which runs beside its `call` even if paused
        self._own: list[list[Any]] = []  # a namespace, a key, and the value that is not in it now

    def own(self, namespace: object, key: str, initial: object) -> None:
        """Gives it its own value of a module's global, a class's attribute, or a key in a mapping such as
        `os.environ`. Call it while none of its threads runs."""
        held: Any = namespace if isinstance(namespace, MutableMapping) else vars(namespace)
        held = _attributes_of(namespace) if isinstance(namespace, type) else held
        self._own = [each for each in self._own if not (each[0] is held and each[1] == key)]
        self._own.append([held, key, initial])

    def add_rank(self) -> Rank:
        """Call it from one of its threads. The rank starts with a copy of each of the process's globals."""
        rank = Rank(len(self.ranks))
        for names, key, _ in self._own:
            if names is not os.environ:
                value = names.get(key)
                rank.globals.append([names, key, value.copy() if type(value) in (dict, list, set) else value])
        self.ranks.append(rank)
        return rank

    @contextmanager
    def entered(self) -> Iterator[None]:
        """With its own globals in place, as they are whenever one of its threads runs."""
        _exchange(self._own)
        try:
            yield
        finally:
            _exchange(self._own)

    def spawn(self, body: Callable[[], object], name: str = "thread") -> SimThread:
        thread = SimThread(self, body, name)
        self.threads.append(thread)
        return thread

    def next_priority(self) -> float:
        """A thread keeps it for life, so the order does not depend on how often anything was polled."""
        return self._priorities.random() if self.world.thread_order else 0

    def run(self, now_ns: int) -> None:
        """Runs its threads until all are blocked. What ends one of them is raised here."""
        self.world.advance(now_ns)
        while self._run_each():
            pass

    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        """Runs a function to its end. While it blocks, every process runs and time skips ahead."""
        results: list[T] = []
        thread = self.spawn(lambda: results.append(function(*arguments)), "main")
        world, give_up_ns = self.world, self.world.now_ns + _LONGEST_CALL_NS
        self._resume(thread)
        while not thread.done:
            running = [
                each
                for each in world.processes
                if each is self or each.name == self.leader or not each.paused
            ]
            if any([process._run_each() for process in running]):  # noqa: C419 (each gets its turn)
                continue
            wakes = [wake for process in running if (wake := process._wake_ns()) is not None]
            if not wakes or min(wakes) > give_up_ns:
                raise SimulatorError(f"{self.name} waits for ever in {place_of(thread)}")
            world.skip_to(min(wakes))
        if not results:
            raise SimulatorError(f"{self.name} exited")
        return results[0]

    @property
    def next_wake_ns(self) -> int | None:
        """When to call `run` again, on the caller's clock."""
        wake_ns = self._wake_ns()
        return None if wake_ns is None else wake_ns - self.world.lead_ns

    @property
    def is_ready(self) -> bool:
        return self.alive and any(thread.until is not None and thread.until() for thread in self.threads)

    def kill(self) -> None:
        """As SIGKILL does: no `finally` runs, and its sockets close."""
        self.alive = False
        while self.at_exit:
            self.at_exit.popitem()[1]()

    def unwind(self) -> None:
        while self.threads:
            thread = self.threads.pop()
            if thread:  # it has started and not ended
                with suppress(Exception), self.entered():
                    thread.parent = getcurrent()
                    thread.switch()
            thread.done, thread.until, thread.handle, thread.raised = True, None, None, None
        self.attached.clear()
        self.ranks.clear()

    def _wake_ns(self) -> int | None:
        wakes = [each.deadline_ns + each.slack_ns for each in self.threads if each.deadline_ns is not None]
        return min(wakes) if wakes and self.alive else None

    def _run_each(self) -> bool:
        if self.world.thread_order:
            by_priority = sorted(self.threads, key=lambda thread: -thread.priority) if self.alive else []
            first = next((thread for thread in by_priority if thread.is_ready(self.world.now_ns)), None)
            if first is not None:
                self._resume(first)
            return first is not None
        ran = False
        for thread in tuple(self.threads):
            if self.alive and thread.is_ready(self.world.now_ns):
                self._resume(thread)
                ran = True
        return ran

    def _resume(self, thread: SimThread) -> None:
        thread.parent = getcurrent()
        self.slices += 1
        thread.slices += 1
        of_rank = thread.rank.globals if thread.rank else []
        _exchange(self._own)
        _exchange(of_rank)
        try:
            thread.switch()
        finally:
            _exchange(of_rank)
            _exchange(self._own)
        if thread.done:
            self.threads.remove(thread)
        if self.world.failure:
            raise self.world.failure
        if error := thread.raised:
            thread.raised = None
            error.add_note(f"in {self.name}'s thread {thread.name!r}")
            raise error


class World:
    """All that the processes of one run share."""

    def __init__(self, seed: int = 0, thread_order: int = 0) -> None:
        self.seed, self.thread_order = seed, thread_order
        self.now_ns = 0
        self.lead_ns = 0  # over the caller's clock, from the time that `Process.call` skipped
        self.processes: list[Process] = []
        self.closed = False
        self.failure: SimulatorError | None = None
        self._shared: dict[type, Any] = {}
        self._idents = 0

    def process(self, name: str) -> Process:
        self.processes.append(Process(self, name))
        return self.processes[-1]

    def shared(self, kind: type[T]) -> T:
        if kind not in self._shared:
            self._shared[kind] = kind()
        found: T = self._shared[kind]
        return found

    def has(self, kind: type) -> bool:
        return kind in self._shared

    def woken(self) -> list[Process]:
        """Those that have a thread to run now, whatever their timers say."""
        return [process for process in self.processes if process.is_ready]

    def advance(self, now_ns: int) -> None:
        self.now_ns = max(self.now_ns, now_ns + self.lead_ns)

    def skip_to(self, world_ns: int) -> None:
        self.lead_ns += world_ns - self.now_ns
        self.now_ns = world_ns

    def new_ident(self) -> int:
        self._idents += 1
        return self._idents

    def close(self) -> None:
        self.closed = True
        for process in self.processes:
            process.kill()
        for process in self.processes:
            process.unwind()
        self.processes.clear()
        self._shared.clear()


def _exchange(owned: list[list[Any]]) -> None:
    for own in owned:
        namespace, key, value = own
        own[2] = namespace.get(key, _ABSENT)
        if value is not _ABSENT:
            namespace[key] = value
        elif own[2] is not _ABSENT:
            del namespace[key]


def _cause_of(ended: BaseException) -> BaseException:
    """The error that led to the end of a process, or else one at the call that ended it."""
    if isinstance(ended.__context__, Exception):
        return ended.__context__
    what = f"it called sys.exit({ended.code!r})" if isinstance(ended, SystemExit) else str(ended)
    return EngineFault(what).with_traceback(ended.__traceback__)


def current() -> SimThread | None:
    """None in kvrig's own code, which gets no stand-in."""
    try:
        thread = getcurrent()
    except RuntimeError:  # a destructor, as Python exits
        return None
    return thread if type(thread) is SimThread and thread.simulated else None


def unsimulated(function: Callable[..., T], *arguments: Any, **keywords: Any) -> T:
    """Calls it with the real clocks, locks and sockets. No other simulated thread runs meanwhile."""
    thread = this_thread()
    thread.simulated = False
    try:
        return function(*arguments, **keywords)
    finally:
        thread.simulated = True


def this_thread() -> SimThread:
    thread = current()
    if thread is None:
        raise SimulatorError("a stand-in was used outside the simulator")
    return thread


def wait_until(
    until: Callable[[], object] | None, timeout_s: float | None = None, *, exact: bool = False
) -> bool:
    """Blocks, and says whether the condition holds. Unless `exact`, a poller's timeouts may come late."""
    if until is not None and until():
        return True
    return this_thread().wait(until, timeout_s, exact)


def polled() -> None:
    """Called from whatever a loop can spin on, so that such a loop gives the others a turn."""
    if thread := current():
        thread.polls_left -= 1
        if thread.polls_left < 0 and not thread.process.world.closed:
            thread.wait(None, _SPIN_S, exact=False)
            thread.polls_left = _POLLS_BEFORE_YIELDING_AGAIN


def unsupported(what: str) -> NoReturn:
    """Ends the run as kvrig's failure, even if the subject catches the exception."""
    thread = this_thread()
    error = SimulatorError(f"the simulator has no stand-in for {what}, which {thread.process.name} uses")
    if not thread.process.world.closed:
        thread.process.world.failure = error
    raise error


def place_of(thread: SimThread) -> str:
    """The innermost line that it is blocked in, outside kvrig's stand-ins and Python's own library."""
    frame = thread.gr_frame
    skipped = (__file__.rpartition("/")[0], threading.__file__.rpartition("/")[0])
    while frame and frame.f_back:
        file = frame.f_code.co_filename
        if "site-packages" in file.removeprefix(skipped[0]) or not file.startswith(skipped):
            break
        frame = frame.f_back
    return f"{frame.f_code.co_name} ({frame.f_code.co_filename}:{frame.f_lineno})" if frame else thread.name
