"""Tries scenarios in a newly started Python, which imports its tree once and forks for each of them.

Run as a module, it is that process. Scenarios and results go through files, so that neither side ever waits
for the other to read.
"""

import os
import pickle
import select
import signal
import subprocess
import sys
import tempfile
from collections import deque
from contextlib import suppress
from itertools import count
from pathlib import Path

from msgspec.structs import replace

from cluster.driver.experiment import prepare
from cluster.interrupts import uninterrupted
from cluster.protocol.config import Config
from cluster.protocol.errors import RunError, cause_in_words
from cluster.runtime import fatal
from cluster.runtime.isolation.child import watch
from cluster.search.isolated import IsolatedTrial
from cluster.search.trial import Trial
from cluster.search.warm_up import warm_up
from cluster.subjects.registry import SUBJECTS

_LOOK_S = 0.01
_GRACE_S = 5


class OtherProcess:
    """With a `folder` it runs the base, and without one the same code as this process."""

    def __init__(self, config: Config, folder: Path | None, jobs: int = 1) -> None:
        self._name = "the base" if folder else "a fresh process"
        self._scratch = tempfile.TemporaryDirectory(prefix="kvrig-")
        self._files, self._tickets = Path(self._scratch.name), count()
        (self._files / "setup").write_bytes(pickle.dumps((config, folder, jobs, fatal.STUCK_S)))
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        if not folder:
            environment["PYTHONHASHSEED"] = "random"  # as where the user will run the repro
        with open(self._files / "log", "wb") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, self._files],
                env=environment,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                bufsize=0,
                start_new_session=True,
            )

    def start(self, config: Config, alone: bool) -> int:
        ticket = next(self._tickets)
        (self._files / f"{ticket}.in").write_bytes(pickle.dumps((config, alone)))
        assert self._process.stdin
        with suppress(BrokenPipeError):  # `has_ended` says why
            self._process.stdin.write(b".")
        return ticket

    def has_ended(self, ticket: int) -> bool:
        if self._process.poll() is not None:
            last = (self._files / "log").read_text(errors="replace").strip().rpartition("\n")[2]
            raise RunError(f"{self._name} cannot run: {last or f'status {self._process.returncode}'}")
        return (self._files / f"{ticket}.out").exists()

    def result(self, ticket: int) -> Trial | None:
        """Waits for it. None if it must be run again, alone."""
        while not self.has_ended(ticket):
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(_LOOK_S)
        path = self._files / f"{ticket}.out"
        trial: Trial | None = pickle.loads(path.read_bytes())
        path.unlink()
        return trial

    def try_alone(self, config: Config) -> Trial:
        trial = self.result(self.start(config, alone=True))
        assert trial
        return trial

    def close(self) -> None:
        with uninterrupted():
            self._process.terminate()  # so that it clears away what its scenarios left
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(_GRACE_S)
            self._process.kill()
            self._process.communicate()
            self._scratch.cleanup()


def _serve(files: Path) -> None:
    config, folder, jobs, fatal.STUCK_S = pickle.loads((files / "setup").read_bytes())
    if folder:
        sys.path.insert(0, str(folder))  # only now, so that kvrig itself is the same on both sides
    prepare(_on_any_release(config))
    if folder:
        warm_up(_on_any_release(config))
    tickets, waiting, running = count(), deque[int](), dict[int, IsolatedTrial]()
    try:
        while True:
            if select.select([0], [], [], 0 if waiting or running else None)[0]:
                if not (news := os.read(0, 4096)):
                    return
                waiting += [next(tickets) for _ in news]
            while waiting and len(running) < jobs:
                path = files / f"{waiting[0]}.in"
                scenario, alone = pickle.loads(path.read_bytes())
                path.unlink()
                with uninterrupted():
                    running[waiting.popleft()] = IsolatedTrial(_on_any_release(scenario), None, alone)
            watch([each.child for each in running.values()])
            for ticket in [ticket for ticket, each in running.items() if each.has_ended()]:
                (files / "partial").write_bytes(pickle.dumps(_result(running.pop(ticket))))
                (files / "partial").rename(files / f"{ticket}.out")
    finally:
        for each in running.values():
            each.close()


def _result(ended: IsolatedTrial) -> Trial | None:
    trial = ended.result()
    if trial:
        trial.reached.clear()
    return trial


def _on_any_release(config: Config) -> Config:
    """A folder often has the code alone, with no version beside it."""
    if not SUBJECTS[config.subject].options:
        return config
    return replace(config, **{config.subject: replace(getattr(config, config.subject), allow_untested=True)})


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        _serve(Path(sys.argv[1]))
    except Exception as error:
        sys.exit(" ".join(cause_in_words(error).splitlines()))
