"""The hosts that `tests/cluster/hosts.sh` builds, as Python sees them."""

import os
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from tests.support.live import PATIENCE_S

CHECKOUT = Path(__file__).parents[2]
_SCRIPT = CHECKOUT / "tests/cluster/hosts.sh"
_PROGRAMS = ("unshare", "nsenter", "ip", "tc", "ss", "ssh", "sshd", "rsync")


def skip_unless_hosts_can_be_built():
    search = f"{os.environ['PATH']}:/usr/sbin:/sbin"
    if missing := [program for program in _PROGRAMS if not shutil.which(program, path=search)]:
        pytest.skip(f"the test hosts need {', '.join(missing)}")
    if subprocess.run(
        ["unshare", "--net", "--pid", "--mount", "--fork", "true"], capture_output=True
    ).returncode:
        pytest.skip("the test hosts need the right to make namespaces, which root has")


class Hosts:
    def __init__(self, folder):
        self._folder = folder

    def up(self, *names):
        self.do("up", sys.prefix, *names)

    def close(self):
        self.do("down")

    def do(self, verb, *arguments):
        done = subprocess.run(
            self._command(verb, *arguments),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=PATIENCE_S,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def run(self, name, *command):
        return self.do("run", name, *command)

    def start(self, name, *command):
        return subprocess.Popen(
            self._command("run", name, *command),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    def is_up(self, name):
        return (self._folder / f"{name}.pid").exists()

    def path(self, name, path):
        """A path on that host, as it can be reached from here."""
        pid = (self._folder / f"{name}.pid").read_text().strip()
        return Path(f"/proc/{pid}/root{path}")

    def programs(self, name):
        """The names of the processes that run on it."""
        names = []
        for file in self.path(name, "/proc").glob("[0-9]*/comm"):
            with suppress(OSError):
                names.append(file.read_text().strip())
        return names

    def _command(self, verb, *arguments):
        return [_SCRIPT, verb, self._folder, *map(str, arguments)]
