"""Does one piece of work in a process of its own, and waits for it."""

from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path
from typing import TypeVar

from cluster.interrupts import uninterrupted
from cluster.protocol.results import Violation
from cluster.runtime.isolation.child import Child, Watcher, watch
from cluster.runtime.isolation.leftovers import Leftovers

_T = TypeVar("_T")


def in_child(
    work: Callable[[Watcher], _T], patience_s: float, keep_files_in: Path | None = None
) -> _T | Violation:
    """The files that it creates are deleted, or moved to `keep_files_in`."""

    def tracked(watcher: Watcher) -> _T:
        leftovers.track()
        return work(watcher)

    with ExitStack() as stack:
        with uninterrupted():
            leftovers = Leftovers()
            stack.callback(leftovers.clear, keep_files_in)
            child = stack.enter_context(closing(Child(tracked, patience_s)))
        while not child.done:
            watch([child])
    return child.result()
