"""Which lines run, by the `coverage` library."""

from collections.abc import Callable
from pathlib import Path

import coverage


def lines_run(work: Callable[[], object], *homes: Path) -> dict[str, set[int]]:
    """By file, for the files that are those, or lie under those folders."""
    include = [f"{home}/*" if home.is_dir() else str(home) for home in homes]
    tracer = coverage.Coverage(data_file=None, config_file=False, include=include, concurrency="greenlet")
    tracer.set_option("run:disable_warnings", ["no-data-collected"])
    with tracer.collect():
        work()
    data = tracer.get_data()
    return {file: set(lines) for file in data.measured_files() if (lines := data.lines(file))}
