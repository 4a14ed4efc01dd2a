"""`make gpu-check`: the tests and benchmarks that need one GPU, and a Markdown table of how they went."""

import argparse
import sys
import time
import tomllib
import traceback
from collections import Counter, defaultdict
from importlib import metadata
from importlib.util import find_spec

import pytest
import torch

from cluster.model.gpu import why_no_gpu
from tests.gpu import speed
from tests.support.gpus import CHECKOUT

TESTS = ["tests/gpu", "tests/transport/test_contract.py", "tests/transport/test_endpoint.py"]


class Outcomes:
    """A pytest plug-in that counts outcomes by file."""

    def __init__(self):
        self.by_file = defaultdict(Counter)

    def pytest_collection_modifyitems(self, items):
        items[:] = [item for item in items if item.path.parent.name == "gpu" or "cuda" in item.name]

    def pytest_collectreport(self, report):
        if not report.passed:
            self._count(report)

    def pytest_runtest_logreport(self, report):
        if report.when == "call" or not report.passed:
            self._count(report)

    def _count(self, report):
        self.by_file[report.nodeid.partition("::")[0]][report.outcome] += 1


def rows_of_tests(outcomes):
    for file, counts in outcomes.by_file.items():
        verdict = "FAILED" if counts["failed"] else "ok" if counts["passed"] else "skipped"
        yield file, ", ".join(f"{count} {outcome}" for outcome, count in sorted(counts.items())), "", verdict


def rows_of_benchmark(benchmark, sizes):
    """A benchmark that breaks gets a row too, so that the table is always printed."""
    name = benchmark.__name__.capitalize()
    if benchmark is speed.attention and not find_spec("triton"):
        yield name, "Triton is not installed", "", "skipped"
        return
    try:
        for row in benchmark(sizes):
            verdict = "ok" if row.aim is None else f"{'meets' if row.ratio >= row.aim else 'BELOW'} {row.aim}"
            yield row.name, row.figure, f"{row.ratio:.3g} of {row.peer}", verdict
    except Exception as error:
        traceback.print_exc()
        yield name, f"{type(error).__name__}: {error}", "", "FAILED"


def table(rows):
    def line(cells):
        return "| " + " | ".join(" ".join(cell.replace("|", "\\|").split()) for cell in cells) + " |"

    return "\n".join([line(("Check", "Result", "Speed", "Verdict")), "|---|---|---|---|", *map(line, rows)])


def machine():
    card = torch.cuda.get_device_properties(0)
    triton = f"Triton {metadata.version('triton')}" if find_spec("triton") else "no Triton"
    project = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]  # it may not be installed
    return (
        f"kvrig {project['version']} on {card.name} (sm_{card.major}{card.minor}), "
        f"torch {torch.__version__}, CUDA {torch.version.cuda}, {triton}"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="tiny benchmarks, whose figures mean nothing")
    sizes = speed.SMALL if parser.parse_args().small else speed.FULL
    if trouble := why_no_gpu():
        print(f"gpu-check needs a GPU, but {trouble}", file=sys.stderr)
        return 3
    started, outcomes = time.monotonic(), Outcomes()
    status = pytest.main(["-q", *(str(CHECKOUT / path) for path in TESTS)], plugins=[outcomes])
    if status == pytest.ExitCode.INTERRUPTED and not any(
        each["failed"] for each in outcomes.by_file.values()
    ):
        return 130
    rows = list(rows_of_tests(outcomes))
    for benchmark in speed.attention, speed.copies, speed.engine:
        rows += rows_of_benchmark(benchmark, sizes)
    failed = bool(status) or any(row[-1] == "FAILED" for row in rows)
    print(f"\n{machine()}: {'FAILED' if failed else 'passed'} in {time.monotonic() - started:.0f} s\n")
    print(table(rows))
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
