"""`kvrig bench`: one function for each benchmark, whose work is in `cluster.bench`."""

import typer

app = typer.Typer(help="Measure kvrig beside a peer.", no_args_is_help=True)
