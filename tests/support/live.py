"""Starts a live run in a session of its own, and finds what it left behind."""

import os
import shutil
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

PATIENCE_S = 240


def wait_for(condition, what):
    """Returns the condition's first true value."""
    deadline = time.monotonic() + PATIENCE_S
    while not (value := condition()):
        assert time.monotonic() < deadline, f"waited in vain for {what}"
        time.sleep(0.05)
    return value


def overrides(*settings):
    return [word for setting in settings for word in ("--set", setting)]


class Isolated:
    """A command with its own temporary folder, whose processes can be told from all others."""

    def __init__(self, command):
        self._temp = Path(tempfile.mkdtemp(dir="/tmp"))  # short enough for Ray to use
        self.process = subprocess.Popen(
            list(map(str, command)),
            env=os.environ | {"TMPDIR": str(self._temp)},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        )

    def finish(self):
        """The exit status, and all that it printed."""
        output, _ = self.process.communicate(timeout=PATIENCE_S)
        return self.process.returncode, output

    def processes(self):
        found = []
        for process in psutil.process_iter(["name", "status"]):
            with suppress(OSError):
                if os.getsid(process.pid) == self.process.pid and process.info["status"] != "zombie":
                    found.append(process)
        return found

    def leftovers(self):
        return [*self.processes(), *self._temp.glob("kvrig*"), *self._temp.glob("ray*")]

    def close(self):
        for process in self.processes():
            with suppress(psutil.Error):
                process.kill()
        shutil.rmtree(self._temp)
