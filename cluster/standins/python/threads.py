"""Threads and locks. Python builds its events, conditions, queues, futures and pools on these."""

import _thread
import _threading_local
import queue
import threading
from concurrent.futures import Future
from functools import cache
from typing import Any

from cluster.standins.patching import assign_everywhere, simulate
from cluster.standins.world import SimThread, current, polled, this_thread, wait_until


class Lock:
    """A real lock that a simulated thread waits for without blocking the real one.

    A lock may be made at import and used by both kinds of thread, so each use decides.
    """

    __slots__ = ("__weakref__", "_lock")

    def __init__(self) -> None:
        self._lock = _thread.allocate_lock()

    def acquire(self, blocking: bool = True, timeout: float = -1) -> bool:
        if current() is None:
            return self._lock.acquire(blocking, timeout)
        polled()
        if blocking and timeout:
            wait_until(self._is_free, None if timeout < 0 else timeout)
        return self._lock.acquire(False)

    __enter__ = acquire

    def release(self) -> None:
        self._lock.release()
        if (thread := current()) and thread.priority and not thread.process.world.closed:
            thread.give_way(self._is_free)

    def __exit__(self, *_: object) -> None:
        self.release()

    def locked(self) -> bool:
        return self._lock.locked()

    def _is_free(self) -> bool:
        return not self._lock.locked()

    def _at_fork_reinit(self) -> None:
        self._lock = _thread.allocate_lock()


class RLock(threading._PyRLock):  # type: ignore[name-defined,misc]
    """Python's own, over the lock above."""

    def _at_fork_reinit(self) -> None:
        self.__init__()  # type: ignore[misc]


class SimpleQueue(queue._PySimpleQueue):  # type: ignore[name-defined,misc]
    """The one in C would block the real thread, but only it is safe in a real thread's signal handler."""

    _in_c = queue.SimpleQueue

    def __new__(cls) -> Any:
        return super().__new__(cls) if current() or cls is not SimpleQueue else cls._in_c()


class Local(_threading_local.local):
    """Python's own, which goes by `current_thread`."""

    _in_c = threading.local

    def __new__(cls, /, *arguments: Any, **keywords: Any) -> Any:
        # torch and others make theirs at import, for state that a whole simulated process can share.
        if cls is Local and not current():
            return cls._in_c()
        return super().__new__(cls, *arguments, **keywords)


_real_future = Future.__init__


def new_future(future: Any) -> None:
    _real_future(future)
    future._number = this_thread().process.world.new_ident()


def hash_of_future(future: Any) -> int:
    """`wait` and `as_completed` walk sets of futures, whose order would otherwise follow their addresses."""
    return int(getattr(future, "_number", None) or object.__hash__(future))


def start_thread(handle: Any) -> None:
    if handle._started.is_set():
        raise RuntimeError("threads can only be started once")
    thread = this_thread().process.spawn(handle.run, handle.name)
    thread.handle, handle._simulated, handle._ident = handle, thread, thread.ident
    handle._started.set()


def get_ident() -> int:
    return this_thread().ident


def current_thread() -> threading.Thread:
    thread = this_thread()
    if thread.handle is None:
        handle: Any = threading.Thread(name=thread.name, daemon=True)
        thread.handle, handle._simulated, handle._ident = handle, thread, thread.ident
    assert thread.handle is not None
    return thread.handle


# A finalizer may ask after a simulated thread from anywhere, so these two go by the thread asked after.
_real_join, _real_is_alive = threading.Thread.join, threading.Thread.is_alive


def join_thread(handle: threading.Thread, timeout: float | None = None) -> None:
    thread: SimThread | None = getattr(handle, "_simulated", None)
    if thread is None:
        _real_join(handle, timeout)
    elif thread is current():
        raise RuntimeError("cannot join current thread")
    elif (caller := current()) and caller.process is thread.process:
        wait_until(lambda: thread.done, timeout)


def thread_is_alive(handle: threading.Thread) -> bool:
    thread: SimThread | None = getattr(handle, "_simulated", None)
    if thread is None:
        return _real_is_alive(handle)
    polled()
    return not thread.done and thread.process.alive


@cache
def install_threads() -> None:
    assign_everywhere(  # these decide for themselves what to do outside a simulated thread
        {
            "threading:Lock": Lock,
            "threading:_allocate_lock": Lock,
            "threading:RLock": RLock,
            "threading:local": Local,
            "threading:Thread.join": join_thread,
            "threading:Thread.is_alive": thread_is_alive,
            "concurrent.futures:Future.__hash__": hash_of_future,
            "concurrent.futures.thread:_global_shutdown_lock": Lock(),  # a pool's `submit` holds it
            "queue:SimpleQueue": SimpleQueue,
        }
    )
    simulate(
        {
            "threading:Thread.start": start_thread,
            "threading:get_ident": get_ident,
            "threading:current_thread": current_thread,
            "concurrent.futures:Future.__init__": new_future,
        }
    )
