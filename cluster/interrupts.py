"""Lets Ctrl-C and SIGTERM through only where stopping leaves nothing half done."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Self


class Interrupts:
    """While entered, a signal is noted, and raised as `KeyboardInterrupt` inside `allowed` alone.

    Off the main thread it does nothing, since no signal arrives there.
    """

    def __init__(self) -> None:
        self._noted = False
        self._allowed = False
        self._diverted: Callable[[], None] | None = None
        self._previous: dict[signal.Signals, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            self._previous = {
                number: signal.signal(number, self._note) for number in (signal.SIGINT, signal.SIGTERM)
            }
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler or signal.SIG_DFL)

    def divert_next(self, action: Callable[[], None] | None) -> None:
        """The next signal calls this and interrupts nothing. The one after it acts as usual."""
        self._diverted = action

    @contextmanager
    def allowed(self) -> Iterator[None]:
        self._allowed = True
        try:
            if self._noted:
                raise KeyboardInterrupt
            yield
        finally:
            self._allowed = False

    def _note(self, *_: object) -> None:
        if action := self._diverted:
            self._diverted = None
            action()
            return
        self._noted = True
        if self._allowed:
            self._allowed = False
            raise KeyboardInterrupt


@contextmanager
def uninterrupted() -> Iterator[None]:
    """A signal that comes meanwhile is raised at the end."""
    with Interrupts() as interrupts:
        yield
        with interrupts.allowed():
            pass
