"""The two errors that reach a user as a message and an exit status, never as a traceback."""

import traceback


class InputError(Exception):
    """Bad usage, config or input (exit status 2). The message names file, place and cause."""


class RunError(Exception):
    """The run could not be carried out (exit status 3)."""


def cause_in_words(error: Exception) -> str:
    """An unexpected error gets its type and its place in the code."""
    if isinstance(error, InputError | RunError):
        return str(error)
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__}: {error} ({frame.filename}:{frame.lineno}, in {frame.name})"
