"""The `kvrig` command. Each command imports its work only when it runs, so that `--help` is quick."""

import io
import os
import signal
import sys
import traceback
from importlib import metadata
from typing import Annotated, NoReturn

import typer

from cluster.cli import bench, bugs, calibrate, hunt, report, run, serve, sweep
from cluster.protocol.errors import InputError, RunError, cause_in_words

app = typer.Typer(
    help="A testbed for disaggregated LLM serving. Start with: kvrig run demo",
    epilog="Exit status: 0, all checks held; 1, a violation; 2, bad usage, config or input; "
    "3, the run could not be carried out; 130, interrupted.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command()(run.run)
app.command()(hunt.hunt)
app.command()(bugs.bugs)
app.command()(sweep.sweep)
app.command()(calibrate.calibrate)
app.command()(report.report)
app.command()(serve.serve)
app.add_typer(bench.app, name="bench")


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"kvrig {metadata.version('kvrig')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    pass


def main() -> None:
    # A job scheduler's SIGTERM gets the same orderly stop as Ctrl-C.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if signal.getsignal(signal.SIGHUP) == signal.SIG_DFL:  # so does a lost terminal, except under nohup
        signal.signal(signal.SIGHUP, lambda *_: signal.raise_signal(signal.SIGTERM))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a user's text, in an ASCII locale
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
