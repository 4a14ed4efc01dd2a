"""Replays a hunt's repros in a fresh process, as the user will. Run as a module, it is that process."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from cluster.config.file import dump_config, load_config
from cluster.driver.experiment import prepare
from cluster.interrupts import uninterrupted
from cluster.protocol.config import Config
from cluster.protocol.errors import InputError, RunError
from cluster.protocol.results import Finding, Hunt
from cluster.runtime import fatal
from cluster.search.isolated import try_isolated
from cluster.subjects.registry import SUBJECTS, FullConfig


class Replayer:
    def __init__(self, hunted: Config) -> None:
        allow_untested = getattr(getattr(hunted, hunted.subject, None), "allow_untested", False)
        self._arguments = [str(fatal.STUCK_S), hunted.subject, json.dumps(allow_untested)]
        self._process: subprocess.Popen[str] | None = None

    def start(self) -> subprocess.Popen[str]:
        """Called early, it lets the process import its engine while the finding is shrunk."""
        with uninterrupted():
            self._process = self._process or subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, *self._arguments],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                text=True,
            )
        return self._process

    def replay(self, hunt: Hunt) -> None:
        """Sets each new finding's `replayed`: whether its repro fails the same check there."""
        findings = [each for each in hunt.findings.values() if each.is_new and each.replayed is None]
        try:
            if findings and hunt.stopped != "interrupted":
                self._replay(findings, hunt.warnings)
        except KeyboardInterrupt:  # the findings stand
            hunt.stopped = "interrupted"
        except (RunError, OSError) as error:
            hunt.warnings.append(f"the findings could not be replayed: {error}")

    def close(self) -> None:
        with uninterrupted():
            if process := self._process:
                with process:
                    process.kill()

    def _replay(self, findings: Sequence[Finding], warnings: list[str]) -> None:
        with tempfile.TemporaryDirectory() as folder:
            repros = [Path(folder, f"{number}.yaml") for number in range(len(findings))]
            for path, finding in zip(repros, findings, strict=True):
                path.write_text(dump_config(finding.repro, defaults=False), "utf-8")
            self.start().communicate(f"{json.dumps(list(map(str, repros)))}\n")
            for path, finding in zip(repros, findings, strict=True):
                if path.with_suffix(".json").exists():
                    check = json.loads(path.with_suffix(".json").read_text())
                else:  # no other process can load it, as with a part that a script or a notebook defines
                    warnings.append(f"no fresh process could run {finding.id}, so it was replayed in a fork")
                    violation = try_isolated(finding.repro).violation
                    check = violation and violation.check
                finding.replayed = check == finding.violation.check


def _main(stuck_s: str, name: str, allow_untested: str) -> None:
    fatal.STUCK_S = float(stuck_s)
    options: Any = SUBJECTS[name].options
    if options:  # the user's own code is imported only with a repro
        section = {name: options(allow_untested=json.loads(allow_untested))}
        SUBJECTS[name].version(FullConfig(runtime="sim", subject=name, **section))
    repros = json.loads(sys.stdin.readline() or "[]")
    for repro in map(Path, repros):
        try:
            violation = try_isolated(prepare(load_config(repro)).config).violation
        except InputError:
            continue
        repro.with_suffix(".json").write_text(json.dumps(violation and violation.check))


if __name__ == "__main__":
    _main(*sys.argv[1:])
