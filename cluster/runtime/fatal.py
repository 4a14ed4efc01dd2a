"""The violations of code under test that does not come back: it raises, exits or never returns."""

import sys
import sysconfig
import traceback
from collections.abc import Sequence
from pathlib import Path
from traceback import FrameSummary

from cluster.parts import own_parts, replaced_part
from cluster.protocol.config import Config
from cluster.protocol.errors import InputError, RunError, crash_in_words
from cluster.protocol.results import NEVER_RETURNS, Violation
from cluster.protocol.workload import WorkItem

PROCESS_ENDED = "process-ended"  # a rule of `crash`
STUCK_S = 10.0  # in one turn of a small run
_TOKENS_PER_STUCK = 100_000
_BLOCKS_PER_STUCK = 1_000_000
_FRAMES_SHOWN = 8
_STDLIB = sysconfig.get_path("stdlib")

Stack = Sequence[FrameSummary]
"""The outermost call first."""


def patience_s(config: Config, items: Sequence[WorkItem]) -> float:
    """How long one turn may take. A large run can take in all its requests, or build a pool, in one."""
    tokens = sum(len(item.prompt) + item.max_tokens for item in items) * config.workload.passes
    blocks = config.engine.blocks + config.offload.blocks
    return STUCK_S * (1 + tokens // _TOKENS_PER_STUCK + blocks // _BLOCKS_PER_STUCK)


def never_returns(stack: Stack, waited_s: float) -> Violation:
    message = f"a call never returns: after {waited_s:g} s it is{_place(stack) or ' still running'}"
    return Violation("progress", message, history=_calls(stack), rule=NEVER_RETURNS)


def process_ended(how: str, status: int, stack: Stack) -> Violation:
    """`how` is `os._exit`, or a signal's name."""
    message = f"the code under test ended its process with status {status}: {how}{_place(stack)}"
    return Violation("crash", message, history=_calls(stack), rule=PROCESS_ENDED)


def crash_of_code_under_test(config: Config, error: Exception | SystemExit) -> Violation | None:
    """For an error outside a worker's turn, as in a router or a constructor. None if it is kvrig's."""
    if isinstance(error, InputError | RunError):
        return None
    theirs = {
        each.__module__
        for part in own_parts(config)
        for each in part.__mro__[: part.__mro__.index(replaced_part(part))]
    }
    called = {frame.f_globals.get("__name__") for frame, _ in traceback.walk_tb(error.__traceback__)}
    if isinstance(error, SystemExit) or theirs & called:  # kvrig itself never exits in mid-run
        stack = traceback.extract_tb(error.__traceback__)
        return Violation(
            "crash", f"the code under test raised {crash_in_words(error)}", history=_calls(stack)
        )
    return None


def _place(stack: Stack) -> str:
    """The last call outside Python's own library, which only waits or fails on its caller's behalf."""
    for frame in reversed(stack):
        if not _in_stdlib(frame.filename):
            return f" at {Path(frame.filename).name}:{frame.lineno} in {frame.name}"
    return ""


def _in_stdlib(file: str) -> bool:
    if not Path(file).is_relative_to(_STDLIB):
        return file.startswith("<frozen")
    return Path(file).relative_to(_STDLIB).parts[0].removesuffix(".py") in sys.stdlib_module_names


def _calls(stack: Stack) -> tuple[str, ...]:
    return tuple(f"{frame.filename}:{frame.lineno} in {frame.name}" for frame in stack[-_FRAMES_SHOWN:])
