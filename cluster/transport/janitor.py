"""Removes a file or folder even if this process is killed."""

import shutil
import subprocess
from pathlib import Path

# Its input closes when this process ends. Children that die with it may write for a moment more.
_SCRIPT = 'read _; sleep 2; rm -rf -- "$0"'


class Janitor:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._process = subprocess.Popen(
            ["sh", "-c", _SCRIPT, path], stdin=subprocess.PIPE, start_new_session=True
        )

    def close(self) -> None:
        """Remove a folder now. A file is left to its owner."""
        shutil.rmtree(self.path, ignore_errors=True)
        with self._process:
            self._process.kill()
