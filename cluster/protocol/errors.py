"""The two errors that reach a user as a message and an exit status, never as a traceback."""

import re
import traceback
from collections.abc import Callable
from pathlib import Path


class InputError(Exception):
    """Bad usage, config or input (exit status 2). The message names file, place and cause."""


class CrashedAtStart(InputError):
    """An engine did not start with this config, and its error is no deliberate refusal."""


class RunError(Exception):
    """The run could not be carried out (exit status 3)."""


class RankLost(Exception):
    """A collective broke. The cause lies with another rank of the worker."""


def cause_in_words(error: BaseException) -> str:
    """An unexpected error gets its type and its place in the code."""
    if isinstance(error, InputError | RunError):
        return str(error)
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__}: {error} ({frame.filename}:{frame.lineno}, in {frame.name})"


def crash_in_words(error: BaseException, name: Callable[[Path], object] = lambda file: file.name) -> str:
    """Unlike `cause_in_words`, it is the same on every machine, so a hunt can group crashes by it."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    place = f"{name(Path(frame.filename))}:{frame.lineno} in {frame.name}"
    return f"{type(error).__name__} at {place}: {str(error) or frame.line}"


def raise_if_stopped(stopped: str | None) -> None:
    """For work that needs a whole result. `stopped` is why a run ended early."""
    if stopped:
        raise KeyboardInterrupt if stopped == "interrupted" else RunError(stopped)


def whole_words(text: str, longest: int) -> str:
    """If it is longer than that, it is cut between two words, and says so."""
    if len(text) <= longest:
        return text
    start = re.sub(r"\s+\S*\Z", "", text[: longest + 1])
    return f"{start[:longest]} ..."
