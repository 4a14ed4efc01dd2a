"""Opens pdb in a frame of the code under test."""

import pdb
import posix
import sys
import traceback
from itertools import takewhile
from types import FrameType, TracebackType
from typing import NoReturn

from cluster.subjects.hosted.blame import is_under_test

_BUILT_IN_ENGINE = ("cluster.engine.", "prefill.", "decode.")


def engine_frame(innermost: FrameType | None) -> FrameType | None:
    """Of the calls that the simulator has made, the last that is in the code under test."""
    frames = (frame for frame, _ in traceback.walk_stack(innermost))
    simulated = takewhile(lambda frame: _module(frame) != "cluster.runtime.sim.runtime", frames)
    return next(filter(_is_engines, simulated), None)


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _is_engines(frame: FrameType) -> bool:
    return is_under_test(frame) or _module(frame).startswith(_BUILT_IN_ENGINE)


class Prompt(pdb.Pdb):
    """For a process that does nothing else, since `quit` ends it."""

    def __init__(self, why: str) -> None:
        super().__init__(nosigint=True)
        self.message(f"\n--pdb: {why}")
        self.reset()

    def in_call(self, frame: FrameType) -> None:
        """`set_trace` would stop only at the next line to run, which is in kvrig."""
        for outer, _ in traceback.walk_stack(frame):
            outer.f_trace, self.botframe = self.trace_dispatch, outer
        self.interaction(frame, None)
        sys.settrace(self.trace_dispatch)

    def post_mortem(self, error: BaseException) -> NoReturn:
        calls = list(traceback.walk_tb(error.__traceback__))
        while any(_is_engines(frame) for frame, _ in calls) and not _is_engines(calls[-1][0]):
            calls.pop()
        cut = None
        for frame, line in reversed(calls):
            cut = TracebackType(cut, frame, frame.f_lasti, line)
        self.interaction(None, cut)
        self.set_quit()

    def set_quit(self) -> NoReturn:
        """An exception would have to pass through the engine, which may catch it."""
        sys.stdout.flush()
        posix._exit(0)
