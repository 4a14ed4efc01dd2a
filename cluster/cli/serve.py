"""`kvrig serve`."""

from typing import Annotated

import typer

from cluster.cli.common import AddressOption, ConfigArgument, OutOption, SetOption, finish


def serve(
    config: ConfigArgument,
    overrides: SetOption = None,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free one.")] = 8000,
    api_key: Annotated[
        str | None, typer.Option(metavar="KEY", envvar="KVRIG_API_KEY", help="Require this key under /v1.")
    ] = None,
    max_requests: Annotated[
        int, typer.Option(min=1, metavar="N", help="With this many open, a request gets status 429.")
    ] = 1024,
    out: OutOption = None,
    address: AddressOption = None,
) -> None:
    """Serve the OpenAI API, with the config's faults and checks on, until Ctrl-C."""
    from cluster import api
    from cluster.report.terminal import say

    outcome = api.serve(
        config,
        overrides or (),
        host=host,
        port=port,
        api_key=api_key,
        max_requests=max_requests,
        out=out,
        address=address,
        on_status=say,
    )
    finish(outcome.folder, outcome.summary)
