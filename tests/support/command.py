"""Runs the `kvrig` command as a user does, and reads what it wrote."""

import json
import subprocess
import sys

KVRIG = [sys.executable, "-c", "from cluster.cli.main import main; main()"]


def kvrig(*arguments, timeout=300, **options):
    return subprocess.run(
        [*KVRIG, *map(str, arguments)], capture_output=True, text=True, timeout=timeout, **options
    )


def read_summary(folder):
    return json.loads((folder / "summary.json").read_text())


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]
