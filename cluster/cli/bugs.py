"""`kvrig bugs`."""

import json
from typing import Annotated

import typer


def bugs(as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False) -> None:
    """List the catalogue of real bugs. `kvrig run NAME` shows one."""
    from cluster import api
    from cluster.report.terminal import say

    entries = api.bugs()
    if as_json:
        print(json.dumps(entries, indent=2))
        return
    for entry in entries:
        say(f"{entry['name']} ({entry['check']}; {entry['source']})", "bold")
        say(f"    {entry['mistake']}")
