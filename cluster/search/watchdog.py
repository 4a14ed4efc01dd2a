"""For a scenario in this process: ends one that outlasts the hunt's time, or that is caught in a loop."""

import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

from cluster.protocol.results import Violation
from cluster.runtime.fatal import never_returns

_LOOK_S = 0.25


# Neither is an `Exception`, which the subject could swallow and the simulator would take for a crash.
class OutOfTime(BaseException):
    pass


class Stuck(BaseException):
    def __init__(self, violation: Violation) -> None:
        self.violation = violation


@contextmanager
def watchdog(patience_s: float, deadline: float | None) -> Iterator[Callable[[], None]]:
    """Yields what to call after each turn. The deadline ends no turn, since one that hangs is a finding.
    A loop is seen by a signal, which needs the main thread."""
    looks, modules = 0, len(sys.modules)

    def pulse() -> None:
        nonlocal looks
        looks = 0
        if deadline is not None and time.monotonic() > deadline:
            raise OutOfTime

    def look(_: int, frame: FrameType | None) -> None:
        nonlocal looks, modules
        looks = looks + 1 if modules == len(sys.modules) else 0  # a large import is no hang
        modules = len(sys.modules)
        if looks * _LOOK_S > patience_s:
            raise Stuck(never_returns(traceback.extract_stack(frame), patience_s))

    if threading.current_thread() is not threading.main_thread():
        yield pulse
        return
    before = signal.signal(signal.SIGVTALRM, look)
    signal.setitimer(signal.ITIMER_VIRTUAL, _LOOK_S, _LOOK_S)
    try:
        yield pulse
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, before)
