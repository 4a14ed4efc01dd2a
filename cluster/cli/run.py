"""`kvrig run`."""

from typing import Annotated

import typer

from cluster.cli.common import (
    AddressOption,
    ConfigArgument,
    JunitOption,
    OutOption,
    SetOption,
    finish,
    progress_bar,
)


def run(
    config: ConfigArgument,
    overrides: SetOption = None,
    out: OutOption = None,
    address: AddressOption = None,
    junit: JunitOption = None,
    pdb: Annotated[
        bool, typer.Option("--pdb", help="After a violation, replay the run and stop there in the debugger.")
    ] = False,
) -> None:
    """Run one experiment, check it, and write a run folder."""
    from cluster import api
    from cluster.cli.ci import CiReports
    from cluster.config.file import load_config
    from cluster.report.summary import Summary
    from cluster.report.terminal import print_verdict
    from cluster.runtime.debugger import debug, debuggable

    with CiReports(f"kvrig run {config}", junit, out) as reports, progress_bar("requests") as on_progress:
        experiment = debuggable(load_config(config, overrides or ())) if pdb else None
        outcome = api.run(
            config,
            overrides or (),
            out=out,
            address=address,
            on_progress=on_progress,
            on_verdict=print_verdict,
        )

    def then(summary: Summary) -> None:
        reports.write(summary)
        if experiment and summary["violations"]:
            debug(experiment, outcome.folder / "pdb")

    finish(outcome.folder, outcome.summary, verdict_shown=bool(outcome.summary["violations"]), then=then)
