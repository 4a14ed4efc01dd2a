"""Keeps each trial as it ends, so that the same command resumes an interrupted sweep."""

import fcntl
import hashlib
import json
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec.structs import replace

from cluster.config.file import dump_config
from cluster.experiments.sweep.grid import GridPoint
from cluster.experiments.sweep.one_trial import SweepTrial
from cluster.protocol.config import Config
from cluster.protocol.errors import InputError
from cluster.report.folder import new_run_folder, write_file
from cluster.report.summary import FORMAT
from cluster.runtime.sim.roofline import FITTED

_FILE = "trials.jsonl"


class Journal:
    """The first line of the file says which sweep it is; each later one is a trial."""

    def __init__(self, out: Path | None, name: str, config: Config, points: Sequence[GridPoint]) -> None:
        header = json.dumps({"format": FORMAT, "inputs": _fingerprint(config, points)}).encode() + b"\n"
        if out and (out / _FILE).exists():
            self.folder = out
        else:
            self.folder = new_run_folder(out, name)
            write_file(self.folder / "config.yaml", dump_config(config))
            write_file(self.folder / _FILE, header.decode())
        self._file = (self.folder / _FILE).open("r+b")
        try:
            self.trials = self._take_over(header)
        except InputError:
            self.close()
            raise

    def add(self, trial: SweepTrial) -> None:
        self.trials.append(trial)  # first, so that a full disk cannot lose its violations
        self._append(msgspec.json.encode(trial) + b"\n")

    def close(self) -> None:
        with suppress(OSError):  # only a line that `add` has already failed on can be left to write
            self._file.close()

    def _append(self, line: bytes) -> None:
        self._file.write(line)
        self._file.flush()

    def _take_over(self, header: bytes) -> list[SweepTrial]:
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"another sweep is writing to {self.folder}") from None
        if self._file.readline() != header:
            raise InputError(
                f"{self.folder} holds a sweep of another config or input; give --out a new folder"
            )
        whole, newline, _torn = self._file.read().rpartition(b"\n")  # a kill can cut the last line short
        try:
            trials = msgspec.json.Decoder(SweepTrial).decode_lines(whole)
        except msgspec.DecodeError as error:
            raise InputError(f"{self.folder / _FILE} is damaged: {error}") from None
        self._file.seek(len(header) + len(whole + newline))
        self._file.truncate()
        return trials


def _settings(config: Config) -> bytes:
    """Without the defaults and under one version, so that a later release can resume this one's sweeps."""
    return dump_config(replace(config, version=1), defaults=False).encode()


def _fingerprint(config: Config, points: Sequence[GridPoint]) -> str:
    digest = hashlib.sha256(_settings(config))
    for cost in dict.fromkeys(point.cost for _, point, _ in points):  # a swept profile may have been edited
        digest.update(_settings(Config(cost=replace(cost, gpus_per_worker=1))))
    paths = set()
    for _, point, _ in points:
        paths |= {point.workload.file, point.workload.shots and point.workload.shots.file}
        if point.cost.gpu:
            paths.add(os.path.join(point.model, "config.json"))
    if any(point.cost.gpu for _, point, _ in points):  # trials under another release's fit do not compare
        digest.update(repr(FITTED).encode())
    for path in sorted(path for path in paths if path and os.path.isfile(path)):
        with open(path, "rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()
