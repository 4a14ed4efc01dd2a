"""Does one piece of work in a forked process, and watches that it returns."""

import faulthandler
import fcntl
import gc
import mmap
import multiprocessing
import os
import posix
import re
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Collection
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from typing import Any, Generic, NoReturn, TypeVar

import psutil

from cluster.interrupts import uninterrupted
from cluster.protocol.errors import InputError, RunError, cause_in_words
from cluster.protocol.results import Violation
from cluster.runtime.fatal import Stack, never_returns, process_ended

_T = TypeVar("_T")

_LOOK_S = 0.1
_HELPERS_SHARE = 0.1  # of a wait for the work's own processes that counts: one may be importing torch
_STOP_SIGNALS = {signal.SIGINT, signal.SIGTERM}
_SHOW_STACK = signal.SIGUSR2


class Watcher:
    """The parent, as the work sees it. The work is watched from its first `pulse`."""

    def __init__(self, pulses: memoryview, pipe: Connection) -> None:
        self._pulses, self._pipe = pulses, pipe
        self._count = 0
        self._debugged = False

    def pulse(self) -> None:
        """It has come back from the code under test, or is about to call it."""
        self._count += 1
        self._pulses[0] = 0 if self._debugged else self._count

    def rest(self) -> None:
        """Until the next pulse, it may take any time."""
        self._pulses[0] = 0

    def tell(self, *message: object) -> None:
        """Calls the parent's `on_message`."""
        self._pipe.send(("message", message))

    def audit(self, event: str, _: object) -> None:
        """Neither a large import nor a person at a debugger is a hang."""
        if event == "import" and self._pulses[0]:
            self.pulse()
        elif event in ("builtins.breakpoint", "pdb.Pdb"):
            self._debugged = True
            self.rest()


class Child(Generic[_T]):
    """It starts as a copy of this process, and nothing that it does to its memory or descriptors comes back.
    It and the processes that it starts end with `close`, or with this process."""

    def __init__(
        self,
        work: Callable[[Watcher], _T],
        patience_s: float,
        on_message: Callable[..., None] = lambda *message: None,
    ) -> None:
        self.done = False
        self._patience_s, self._on_message = patience_s, on_message
        self._outcome: tuple[str, Any] | None = None
        self._stacks = tempfile.TemporaryFile()  # noqa: SIM115
        self._pulses = memoryview(mmap.mmap(-1, 8)).cast("Q")
        self._pipe, theirs = multiprocessing.Pipe(duplex=False)
        lifeline, self._lifeline = os.pipe()
        _flush()
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)  # until the child can catch them
        try:
            self._pid = os.fork()
            if not self._pid:
                self._live(work, theirs, lifeline)
            theirs.close()
            os.close(lifeline)
            self._process = psutil.Process(self._pid)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        self._status: int | None = None
        self._looked, self._cpu_s, self._seen, self._silent_s = time.monotonic(), 0.0, 0, 0.0

    @property
    def pulses(self) -> int:
        return int(self._pulses[0])

    def result(self) -> _T | Violation:
        """Once it is `done`. A violation says that the work never returned, or ended the process."""
        assert self._outcome
        kind, value = self._outcome
        if kind == "raised":
            raise value
        return value  # type: ignore[no-any-return]

    def interrupt(self) -> None:
        """As Ctrl-C would, which does not reach it."""
        if self._status is None:
            os.kill(self._pid, signal.SIGINT)

    def close(self) -> None:
        if self._status is not None:
            return
        with uninterrupted():
            os.kill(self._pid, signal.SIGKILL)
            with suppress(ProcessLookupError, PermissionError):  # it has no group yet, or no living member
                os.killpg(self._pid, signal.SIGKILL)
            self._status = os.waitstatus_to_exitcode(os.waitpid(self._pid, 0)[1])
            self._pipe.close()
            self._stacks.close()
            os.close(self._lifeline)

    def _live(self, work: Callable[[Watcher], _T], pipe: Connection, lifeline: int) -> NoReturn:
        pid, watcher = os.getpid(), Watcher(self._pulses, pipe)
        try:
            try:
                os.close(self._lifeline)
                _detach(lifeline)
                _show_last_stack(self._stacks.fileno())
                sys.addaudithook(watcher.audit)
                outcome: tuple[str, object] = "returned", work(watcher)
            except BaseException as error:
                outcome = "raised", _portable(error)
            watcher.rest()
            _flush()
            if os.getpid() == pid:  # and not a fork that the work made
                pipe.send(outcome)
        finally:
            posix._exit(0)

    def _look(self) -> None:
        ended = self._process.status() == psutil.STATUS_ZOMBIE  # first, so that all it said is in the pipe
        with suppress(EOFError):
            if self._pipe.poll():
                kind, value = self._pipe.recv()
                if kind == "message":
                    self._on_message(*value)
                else:
                    self._end(kind, value)
                return
        if ended:
            self._died()
        elif self._is_stuck():
            os.kill(self._pid, _SHOW_STACK)
            _wait_for_death(self._process)
            self._end("returned", never_returns(self._stack(), self._patience_s))

    def _is_stuck(self) -> bool:
        """Time in which a busy machine keeps it from running does not count."""
        now = time.monotonic()
        if now - self._looked < _LOOK_S:
            return False
        elapsed_s, self._looked = min(now - self._looked, 2 * _LOOK_S), now
        cpu_s = sum(self._process.cpu_times()[:2])
        used_s, self._cpu_s = cpu_s - self._cpu_s, cpu_s
        if not self.pulses or self.pulses != self._seen:
            self._seen, self._silent_s = self.pulses, 0
        elif _is_working(self._process):
            self._silent_s += min(used_s, elapsed_s)
        elif any(map(_is_working, self._process.children(recursive=True))):
            self._silent_s += elapsed_s * _HELPERS_SHARE
        else:
            self._silent_s += elapsed_s
        return self._silent_s >= self._patience_s

    def _died(self) -> None:
        stack = self._stack()
        self.close()
        assert self._status is not None
        if self._status == -signal.SIGKILL:
            self._end(
                "raised",
                RunError("the code under test was killed, perhaps for lack of memory"),
            )
        else:
            how = signal.Signals(-self._status).name if self._status < 0 else "os._exit"
            self._end("returned", process_ended(how, self._status, stack))

    def _end(self, kind: str, value: object) -> None:
        self.done, self._outcome = True, (kind, value)
        self.close()

    def _stack(self) -> Stack:
        self._stacks.seek(0)
        frames = re.findall(r'File "(.*)", line (\d+) in (.*)', self._stacks.read().decode())
        return [
            traceback.FrameSummary(file, int(line), name, lookup_line=False)
            for file, line, name in reversed(frames)
            if file != __file__
        ]


def watch(children: Collection[Child[Any]]) -> None:
    """Waits a moment for news of those that are not `done`."""
    running = [child for child in children if not child.done]
    wait([child._pipe for child in running], _LOOK_S)
    for child in running:
        child._look()


def _detach(lifeline: int) -> None:
    os.setsid()
    # The kernel sends SIGIO to the whole group once the parent's end closes, however the parent ended.
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
    gc.freeze()  # or looking for cycles would copy all of the parent's memory
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)  # OpenMP would wait for the parent's threads, which a fork lacks
    for number in _STOP_SIGNALS:
        signal.signal(number, signal.default_int_handler)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOP_SIGNALS)


def _show_last_stack(file: int) -> None:
    """On a fatal signal, on the parent's request, and in `os._exit`."""
    faulthandler.enable(file, all_threads=False)
    signal.signal(_SHOW_STACK, signal.SIG_DFL)
    faulthandler.register(_SHOW_STACK, file, all_threads=False, chain=True)  # and then it dies
    pid = os.getpid()

    def _exit(status: int) -> NoReturn:
        if os.getpid() == pid:
            faulthandler.dump_traceback(file, all_threads=False)
        posix._exit(status)

    if os._exit is posix._exit:  # or a subject stands in for it, and ends only the worker that calls it
        os._exit = _exit


def _wait_for_death(process: psutil.Process) -> None:
    """Without reaping it, so that its id still names its group."""
    deadline = time.monotonic() + 5
    while process.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
        time.sleep(0.01)


def _is_working(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return process.status() in (psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP)
    return False


def _portable(error: BaseException) -> BaseException:
    """Any other error may not pickle, and would lose its place in the code."""
    if isinstance(error, KeyboardInterrupt):
        return KeyboardInterrupt()
    portable = (InputError if isinstance(error, InputError) else RunError)(cause_in_words(error))
    portable.add_note("".join(traceback.format_exception(error)))
    return portable


def _flush() -> None:
    for stream in sys.stdout, sys.stderr:
        with suppress(OSError, ValueError):  # a closed pipe or file
            stream.flush()
