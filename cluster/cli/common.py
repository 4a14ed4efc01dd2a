"""The options, progress bar and ending that the commands share."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer

ConfigArgument = Annotated[
    str, typer.Argument(metavar="CONFIG", help="A YAML file, or the name of a shipped config such as demo.")
]
SetOption = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Set a dotted config key to a YAML value. Repeatable."),
]
OutOption = Annotated[
    Path | None, typer.Option(metavar="DIR", help="The run folder. By default, a new one under runs/.")
]
AddressOption = Annotated[
    str | None, typer.Option(metavar="HOST:PORT", help="Join this Ray cluster instead of starting one.")
]
JunitOption = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Also write the verdict as JUnit XML, for CI.")
]

# A process that is forked while the bar is drawn would inherit the terminal's locks, held for good.
_drawing = threading.Lock()
os.register_at_fork(
    before=_drawing.acquire, after_in_parent=_drawing.release, after_in_child=_drawing.release
)


@contextmanager
def progress_bar(unit: str) -> Iterator[Callable[[int, int], None]]:
    """Yields a function of (done, total). The bar shows only on a terminal, and leaves nothing behind."""
    from rich import progress
    from rich.console import Console

    console = Console(stderr=True)
    columns = (
        progress.SpinnerColumn(),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TextColumn("{task.description}"),
        progress.TimeElapsedColumn(),
    )
    with progress.Progress(
        *columns, console=console, transient=True, auto_refresh=False, disable=not console.is_terminal
    ) as bar:
        task, ended = bar.add_task("starting", total=None), threading.Event()

        def draw() -> None:
            while not ended.wait(0.25):
                with _drawing:
                    bar.refresh()

        drawer = threading.Thread(target=draw, daemon=True)
        drawer.start()
        try:
            yield lambda done, total: bar.update(task, description=unit, completed=done, total=total)
        finally:
            ended.set()
            drawer.join()


def finish(
    folder: Path,
    summary: dict[str, Any],
    verdict_shown: bool = False,
    then: Callable[[dict[str, Any]], None] = lambda summary: None,
) -> NoReturn:
    """Prints the summary, gives it to `then`, and exits with its status."""
    from cluster.report.summary import exit_status
    from cluster.report.terminal import print_details, print_verdict, say

    if not verdict_shown:
        print_verdict(summary)
    print_details(summary)
    say(f"Results: {folder}")
    then(summary)
    raise typer.Exit(exit_status(summary))
