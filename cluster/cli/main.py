"""Starts the `kvrig` command, and turns whatever ends it into an exit status."""

import io
import os
import signal
import sys
import traceback
from typing import NoReturn


def main() -> None:
    _fix_hash_seed()
    # A job scheduler's SIGTERM gets the same orderly stop as Ctrl-C.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if signal.getsignal(signal.SIGHUP) == signal.SIG_DFL:  # so does a lost terminal, except under nohup
        signal.signal(signal.SIGHUP, lambda *_: signal.raise_signal(signal.SIGTERM))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a user's text, in an ASCII locale
    try:
        _run()
    except KeyboardInterrupt:
        sys.exit(130)


def _fix_hash_seed() -> None:
    """A hunt's base runs in another process, where a set of strings must have the same order as here."""
    has_base = sys.argv[1:2] == ["hunt"] and any(each.partition("=")[0] == "--base" for each in sys.argv)
    if has_base and not os.environ.get("PYTHONHASHSEED", "").isdigit():
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | {"PYTHONHASHSEED": "0"})


def _run() -> None:
    # Imported here, so that a Ctrl-C in the meantime is as quiet as a later one.
    from cluster.cli.app import app
    from cluster.protocol.errors import InputError, RunError, cause_in_words

    try:
        app(prog_name="kvrig")
    except InputError as error:
        _fail(str(error), 2)
    except Exception as error:  # left alone, Python would exit with 1, which means a violation
        if os.environ.get("KVRIG_DEBUG"):
            traceback.print_exc()
        if isinstance(error, RunError | OSError):
            _fail(str(error), 3)
        _fail(f"{cause_in_words(error)}. KVRIG_DEBUG=1 shows the whole stack.", 3)


def _fail(message: str, status: int) -> NoReturn:
    from cluster.report.terminal import say

    say(f"kvrig: {message}", "red", stderr=True)
    sys.exit(status)
