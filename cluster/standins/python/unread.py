"""Errors that end up in a future or a task, where they vanish unless somebody asks for the result."""

import asyncio
from concurrent.futures import Future
from functools import cache
from typing import Any

from cluster.standins.patching import simulate_around
from cluster.standins.world import Process, this_thread


class Unread(dict[Any, BaseException]):
    """One process's failed futures that nobody has asked."""


class Tasks(list[asyncio.Task[Any]]):
    """One process's."""


def unread_errors(process: Process) -> list[BaseException]:
    """asyncio itself keeps track of a task's, for the warning that it logs."""
    tasks = [task for task in process.attached.get(Tasks, ()) if task._log_traceback]
    errors = [*process.attached.get(Unread, {}).values(), *[task.exception() for task in tasks]]
    return [error for error in errors if isinstance(error, Exception | SystemExit)]


def _unread() -> Unread:
    unread: Unread = this_thread().process.attached.setdefault(Unread, Unread())
    return unread


def _failing(set_exception: Any, future: Future[Any], exception: BaseException) -> None:
    if not hasattr(future, "_given_up"):
        _unread()[future] = exception
    set_exception(future, exception)


def _reading(read: Any, future: Future[Any], timeout: float | None = None) -> Any:
    try:
        return read(future, timeout)
    finally:
        if future.done():
            _unread().pop(future, None)


def _cancelling(cancel: Any, future: Any) -> Any:
    """One that is running cannot be stopped, but its caller has said that it wants no answer."""
    future._given_up = True
    _unread().pop(future, None)
    return cancel(future)


@cache
def install_unread() -> None:
    simulate_around(
        {
            "concurrent.futures:Future.set_exception": _failing,
            "concurrent.futures:Future.cancel": _cancelling,
            "concurrent.futures:Future.result": _reading,
            "concurrent.futures:Future.exception": _reading,
        }
    )
