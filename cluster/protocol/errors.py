"""The two errors that reach a user as a message and an exit status, never as a traceback."""


class InputError(Exception):
    """Bad usage, config or input (exit status 2). The message names file, place and cause."""


class RunError(Exception):
    """The run could not be carried out (exit status 3)."""
