"""The pytest plug-in: collects repro files as tests.

pytest loads it in every project that shares kvrig's environment, so it imports nothing of kvrig's. Repros run
in another process, since importing an engine for the simulator changes that engine for good.
"""

import os
import subprocess
import sys
from collections.abc import Iterator
from json import dumps, loads
from pathlib import Path
from typing import Any

import pytest


class _Runner:
    """`cluster.cli.repro_runner`, which is kept from one test to the next."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[str] | None = None

    def run(self, repro: Path) -> str:
        """Why it fails, or nothing."""
        try:
            while (failure := self._ask(repro)) is None:  # that process has imported another engine
                self.close()
        except BaseException:  # after a timeout, its late answer must not pass for the next test's
            self.close()
            raise
        return failure

    def close(self) -> None:
        if process := self._process:
            self._process = None
            process.terminate()
            process.communicate()

    def _ask(self, repro: Path) -> str | None:
        if not self._process:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "cluster.cli.repro_runner"],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
            )
        assert self._process.stdout
        print(dumps(str(repro)), file=self._process.stdin, flush=True)
        if not (answer := self._process.stdout.readline()):
            pytest.fail(f"kvrig's process ended with status {self._process.wait()}", pytrace=False)
        failure: str | None = loads(answer)
        return failure


_RUNNER = pytest.StashKey[_Runner]()


class ReproTest(pytest.Item):
    def runtest(self) -> None:
        if _RUNNER not in self.config.stash:
            self.config.stash[_RUNNER] = _Runner()
            self.config.add_cleanup(self.config.stash[_RUNNER].close)
        if failure := self.config.stash[_RUNNER].run(self.path):
            pytest.fail(failure, pytrace=False)

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, f"kvrig run {self.path.name}"


class ReproFile(pytest.File):
    def collect(self) -> Iterator[ReproTest]:
        yield ReproTest.from_parent(self, name="repro")


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addini("kvrig_repros", "Patterns of the files to run with kvrig", "args", ["*.kvrig.yaml"])


def pytest_collect_file(file_path: Path, parent: Any) -> ReproFile | None:
    if any(map(file_path.match, parent.config.getini("kvrig_repros"))):
        return ReproFile.from_parent(parent, path=file_path)
    return None
