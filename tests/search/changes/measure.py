"""Measures the merge gate on the changes of `edits.py` that are for the installed engine.

python -m tests.search.changes.measure [--quick] [NAME ...]

Each is made in a folder of links, so the installed engine stays as it is. A hunt has one job for each tree,
and is interrupted once all of its processes together have used 120 s of CPU. With `--quick` it is also
interrupted at its finding, which is then neither shrunk nor replayed.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from cluster.search.sources import home_of
from tests.search.changes.edits import CHANGES
from tests.support.command import KVRIG
from tests.support.trees import edited_tree

CPU_S = 120


def trees(change, folder):
    """The base and the changed tree."""
    edits = [(change.file, *each) for each in change.edits]
    return edited_tree(change.engine, [], folder / "base"), edited_tree(
        change.engine, edits, folder / "change"
    )


def start_hunt(change, folder, *options, config=None):
    base, changed = trees(change, folder)
    command = [
        *KVRIG,
        "hunt",
        config or change.engine,
        "--base",
        base,
        "--out",
        folder / "out",
        "--jobs",
        "1",
        *options,
    ]
    path = os.pathsep.join([str(changed), *filter(None, [os.environ.get("PYTHONPATH")])])
    with open(folder / "log", "w") as log:
        return subprocess.Popen(command, env=os.environ | {"PYTHONPATH": path}, stdout=log, stderr=log)


def cpu_s(process):
    total = 0
    with suppress(psutil.NoSuchProcess):
        for each in process, *process.children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                total += sum(each.cpu_times()[:4])
    return total


def measure(name, folder, quick):
    started, before = time.monotonic(), sum(os.times()[2:4])
    hunt = start_hunt(CHANGES[name], folder, "--seconds", "3600")
    process, found_s, interrupted = psutil.Process(hunt.pid), None, False
    while hunt.poll() is None:
        time.sleep(0.5)
        used_s = cpu_s(process)
        if found_s is None and "Found " in (folder / "log").read_text():
            found_s = used_s
        if (quick if found_s else used_s > CPU_S) and not interrupted:
            hunt.terminate()
            interrupted = True
    if not (folder / "out/summary.json").exists():
        return f"{name}: status {hunt.returncode}: {(folder / 'log').read_text()}"
    summary = json.loads((folder / "out/summary.json").read_text())
    found = [each["id"] for each in summary["findings"] if not each["on_base"]]
    lines = summary.get("changed_lines", {})
    return (
        f"{name} ({CHANGES[name].kind}): status {hunt.returncode} {found}; "
        f"CPU {found_s or 0:.0f} s to the finding, {sum(os.times()[2:4]) - before:.0f} s to the end; "
        f"wall {time.monotonic() - started:.0f} s; {summary['scenarios']} scenarios; "
        f"{lines.get('ran')} of {lines.get('total')} lines ran; "
        f"{sum('to timing' in each for each in summary['notices'])} put down to timing, "
        f"{len(summary.get('fixed', ()))} fixed"
    )


if __name__ == "__main__":
    names = [each for each in sys.argv[1:] if each != "--quick"]
    for name in names or [name for name, change in CHANGES.items() if home_of(change.engine)]:
        folder = Path(tempfile.mkdtemp(prefix=f"{name}-"))
        print(f"{measure(name, folder, '--quick' in sys.argv)}; see {folder}", flush=True)
