"""The `greenlet` package's interface on real threads, of which only one runs at a time.

An exported test uses it, so that it needs nothing but its engine.
"""

import _thread
import sys
from types import FrameType
from typing import ClassVar


class GreenletExit(BaseException):
    pass


class greenlet:
    running: ClassVar["greenlet"]

    def __init__(self) -> None:
        self.parent: greenlet | None = None
        self._ident: int | None = None
        self._baton = _thread.allocate_lock()
        self._baton.acquire()

    def run(self) -> None:
        raise NotImplementedError

    def switch(self) -> None:
        caller, greenlet.running = greenlet.running, self
        if self._ident is None:
            self._ident = 0
            _thread.start_new_thread(self._main, ())
        else:
            self._baton.release()
        caller._baton.acquire()

    @property
    def gr_frame(self) -> FrameType | None:
        return sys._current_frames().get(self._ident or 0)

    def _main(self) -> None:
        self._ident = _thread.get_ident()
        self.run()
        assert self.parent is not None
        greenlet.running = self.parent
        self.parent._baton.release()


def getcurrent() -> greenlet:
    if not hasattr(greenlet, "running"):
        greenlet.running = greenlet()
        greenlet.running._ident = _thread.get_ident()
    return greenlet.running
