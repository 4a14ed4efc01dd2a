"""`kvrig report`."""

from pathlib import Path
from typing import Annotated

import typer


def report(
    folder: Annotated[Path, typer.Argument(metavar="RUN_DIR", help="The folder of a run, hunt or sweep.")],
) -> None:
    """Rebuild a folder's report.html from its other files."""
    from cluster import api
    from cluster.report.terminal import say

    say(api.report(folder))
