"""Claims a run folder, and writes a run's files into it."""

import json
import os
import re
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from cluster.config.file import dump_config
from cluster.driver.experiment import Experiment
from cluster.interrupts import Interrupts
from cluster.protocol.errors import InputError, RunError
from cluster.protocol.results import RunResult, Violation
from cluster.report.page import render_report
from cluster.report.perfetto import perfetto_trace
from cluster.report.summary import FORMAT, Summary, request_rows, summarize

STILL_RUNNING = "still running, or killed"
# What a folder says until its run writes more, and so for good if the run is killed.
_UNFINISHED = {
    "format": FORMAT,
    "ok": False,
    "complete": False,
    "stopped": STILL_RUNNING,
    "violations": [],
}
_VERDICT_BYTES = 1 << 16


def new_run_folder(out: Path | None, name: str) -> Path:
    """`out`, which must be new or empty, or else a fresh folder under `runs/`."""
    if out is not None:
        if not _claim(out):
            raise InputError(
                f"{out} is not empty, and a run never overwrites another; give --out a new folder"
            )
        return out
    stem = f"{time.strftime('%Y%m%d-%H%M%S')}-{re.sub(r'[^A-Za-z0-9_.-]+', '-', Path(name).stem)[:60]}"
    candidates = (Path("runs", f"{stem}-{number}" if number > 1 else stem) for number in count(1))
    return next(folder for folder in candidates if _claim(folder))


def _claim(folder: Path) -> bool:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if any(folder.iterdir()):
            return False
        with (folder / "summary.json").open("x") as file:  # exclusive, so two runs cannot both win
            file.write(json.dumps(_UNFINISHED).ljust(_VERDICT_BYTES))
    except OSError as error:
        if isinstance(error, FileExistsError) and folder.is_dir():
            return False
        raise InputError(f"cannot make the run folder {folder}: {error.strerror}; try --out") from None
    return True


def save_violations(folder: Path, violations: Sequence[Violation | dict[str, Any]]) -> None:
    """While a run goes on, so that nothing that ends it loses them."""
    save_verdict(folder, _UNFINISHED | {"violations": msgspec.to_builtins(violations)}, _VERDICT_BYTES)


def write_file(path: Path, text: str) -> None:
    """Whole or not at all, so that an interruption never leaves half a file."""
    partial = path.with_name(f".{path.name}.partial")
    partial.write_text(text, encoding="utf-8", errors="backslashreplace", newline="")
    partial.replace(path)


def write_summary(folder: Path, summary: Summary, least_bytes: int = 0) -> None:
    write_file(folder / "summary.json", json.dumps(summary, indent=2).ljust(least_bytes) + "\n")


def write_report(folder: Path) -> Path:
    write_file(folder / "report.html", render_report(folder))
    return folder / "report.html"


def write_run(
    folder: Path,
    experiment: Experiment,
    result: RunResult,
    wall_s: float,
    on_verdict: Callable[[Summary], None] | None = None,
    **extra: Any,
) -> Summary:
    """Returns the summary, to which `extra` adds keys. Violations are saved and shown to `on_verdict`
    first, and no signal or full disk can lose them after that."""
    with Interrupts() as interrupts:
        summary = summarize(experiment, result, wall_s) | extra
        if result.violations:
            save_verdict(folder, summary | {"complete": False, "stopped": "killed while writing its results"})
            if on_verdict:
                on_verdict(summary)
        try:
            with interrupts.allowed():
                _write_files(folder, experiment, result, summary)
        except (KeyboardInterrupt, OSError) as error:
            leave_unfinished(folder, summary, error)
    return summary


def leave_unfinished(folder: Path, summary: Summary, error: KeyboardInterrupt | OSError) -> None:
    """Notes that the files could not all be written. A full disk is an error, unless a violation stands."""
    cause = "interrupted"
    if isinstance(error, OSError):
        cause = f"cannot write the results to {folder}: {error.strerror}"
    summary |= {"ok": False, "complete": False, "stopped": cause}
    save_verdict(folder, summary)
    if not summary["violations"] and isinstance(error, OSError):
        raise RunError(cause) from None
    summary["warnings"].append(f"the run folder is not whole: {cause}")


def save_verdict(folder: Path, summary: Summary, least_bytes: int = 0) -> None:
    """On a full disk it keeps the verdict alone, in the room that the last summary took."""
    try:
        write_summary(folder, summary, least_bytes)
    except OSError:
        with suppress(OSError), (folder / "summary.json").open("r+") as file:
            room = os.fstat(file.fileno()).st_size
            verdict = {key: summary[key] for key in _UNFINISHED}
            while len(json.dumps(verdict)) > room and len(found := verdict["violations"]) > 1:
                verdict["violations"] = found[: len(found) // 2]
            file.write(json.dumps(verdict).ljust(room))


def _write_files(folder: Path, experiment: Experiment, result: RunResult, summary: Summary) -> None:
    write_file(folder / "config.yaml", dump_config(experiment.config))
    with (folder / "requests.jsonl").open("w") as file:
        # ASCII only: some readers take U+2028 in a model's text for the end of a line.
        file.writelines(json.dumps(row) + "\n" for row in request_rows(experiment, result))
    if experiment.config.capture_experts:
        _write_experts(folder / "experts.npz", experiment, result)
    trace = perfetto_trace(result, list(experiment.config.workers.roles()))
    (folder / "trace.json").write_bytes(msgspec.json.encode(trace))
    write_summary(folder, summary)  # after the rest, so that `complete` vouches for them
    write_report(folder)


def _write_experts(path: Path, experiment: Experiment, result: RunResult) -> None:
    assert experiment.layout.expert_shape
    arrays: dict[str, Any] = {
        str(record.request): np.frombuffer(record.experts, np.int16).reshape(
            -1, *experiment.layout.expert_shape
        )
        for record in result.records
    }
    np.savez_compressed(path, **arrays)
