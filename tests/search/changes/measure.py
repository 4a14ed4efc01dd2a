"""Measures the merge gate on the changes of `edits.py` that are for the installed engine.

python -m tests.search.changes.measure [NAME ...]

Each is made in a folder of links, so the installed engine stays as it is. A hunt is interrupted if it has
no finding 120 s after the command started. It takes every core, so run nothing beside it.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from cluster.search.sources import home_of
from tests.search.changes.edits import CHANGES
from tests.support.command import KVRIG
from tests.support.trees import edited_tree

LIMIT_S = 120


def trees(change, folder):
    """The base and the changed tree."""
    edits = [(change.file, *each) for each in change.edits]
    return edited_tree(change.engine, [], folder / "base"), edited_tree(
        change.engine, edits, folder / "change"
    )


def start_hunt(change, folder, *options, config=None):
    base, changed = trees(change, folder)
    command = [*KVRIG, "hunt", config or change.engine, "--base", base, "--out", folder / "out", *options]
    path = os.pathsep.join([str(changed), *filter(None, [os.environ.get("PYTHONPATH")])])
    with open(folder / "log", "w") as log:
        return subprocess.Popen(command, env=os.environ | {"PYTHONPATH": path}, stdout=log, stderr=log)


def measure(name, folder):
    hunt = start_hunt(CHANGES[name], folder, "--seconds", "3600")
    started, found_s = time.monotonic(), None
    while found_s is None and hunt.poll() is None and time.monotonic() - started < LIMIT_S:
        time.sleep(0.5)
        if "Found " in (folder / "log").read_text():
            found_s = time.monotonic() - started
    if found_s is None:
        hunt.terminate()
    hunt.wait()
    if not (folder / "out/summary.json").exists():
        return f"{name}: status {hunt.returncode}: {(folder / 'log').read_text()}"
    summary = json.loads((folder / "out/summary.json").read_text())
    found = [each["id"] for each in summary["findings"] if not each["on_base"]]
    lines = summary.get("changed_lines", {})
    return (
        f"{name} ({CHANGES[name].kind}): status {hunt.returncode} {found}; "
        f"{found_s or 0:.0f} s to the finding, {time.monotonic() - started:.0f} s to the end; "
        f"{summary['scenarios']} scenarios; "
        f"{lines.get('ran')} of {lines.get('total')} lines ran; "
        f"{sum('to timing' in each for each in summary['notices'])} put down to timing, "
        f"{len(summary.get('fixed', ()))} fixed"
    )


if __name__ == "__main__":
    for name in sys.argv[1:] or [name for name, change in CHANGES.items() if home_of(change.engine)]:
        folder = Path(tempfile.mkdtemp(prefix=f"{name}-"))
        print(f"{measure(name, folder)}; see {folder}", flush=True)
