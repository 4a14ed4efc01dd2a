"""`kvrig hunt`."""

from pathlib import Path
from typing import Annotated, get_args

import typer

from cluster.cli.common import ConfigArgument, JunitOption, OutOption, SetOption, finish, progress_bar
from cluster.protocol.known_failure import Severity

_LEVELS = ", ".join(get_args(Severity))


def hunt(
    config: ConfigArgument,
    overrides: SetOption = None,
    out: OutOption = None,
    scenarios: Annotated[
        int | None,
        typer.Option(min=1, help="Try this many. With no limit: 2,000, or 100 s with --base."),
    ] = None,
    seconds: Annotated[
        float | None, typer.Option(min=0.001, help="Stop after this long, even in mid-shrink.")
    ] = None,
    jobs: Annotated[
        int | None,
        typer.Option(
            min=1, max=256, help="Processes: by default, one a core. They do not change the result."
        ),
    ] = None,
    keep_going: Annotated[
        bool, typer.Option("--keep-going", help="Go on past a violation, and group the findings by cause.")
    ] = False,
    known: Annotated[
        Path | None,
        typer.Option(
            metavar="PATH", help="Findings to count and go past: a hunt's folder, or a YAML list of ids."
        ),
    ] = None,
    severity: Annotated[
        Severity,
        typer.Option(metavar="LEVEL", help=f"Count and go past what is milder than this: {_LEVELS}."),
    ] = "slow",
    base: Annotated[
        str | None,
        typer.Option(
            metavar="PATH",
            help="The code before a change, as a folder or a git revision. Fail only for what got worse.",
        ),
    ] = None,
    address: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="Run the scenarios on this Ray cluster.")
    ] = None,
    junit: JunitOption = None,
) -> None:
    """Search simulated scenarios for a violation, shrink it, and write repro.yaml."""
    from cluster import api
    from cluster.cli.ci import CiReports
    from cluster.report.terminal import say

    with CiReports(f"kvrig hunt {config}", junit, out) as reports, progress_bar("scenarios") as on_progress:
        outcome = api.hunt(
            config,
            overrides or (),
            out=out,
            scenarios=scenarios,
            seconds=seconds,
            jobs=jobs or 0,
            keep_going=keep_going,
            known=known,
            severity=severity,
            base=base,
            address=address,
            on_progress=on_progress,
            on_status=say,
        )
    finish(outcome.folder, outcome.summary, then=reports.write)
