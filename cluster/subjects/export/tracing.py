"""Which lines run, by the `coverage` library."""

from collections.abc import Callable
from pathlib import Path

import coverage


def lines_run(work: Callable[[], object], folder: Path) -> dict[str, set[int]]:
    """By file, for the files under that folder."""
    tracer = coverage.Coverage(
        data_file=None, config_file=False, include=f"{folder}/*", concurrency="greenlet"
    )
    tracer.set_option("run:disable_warnings", ["no-data-collected"])
    with tracer.collect():
        work()
    data = tracer.get_data()
    return {file: set(lines) for file in data.measured_files() if (lines := data.lines(file))}
