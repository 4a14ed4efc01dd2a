"""Replays a hunt's repros in a fresh process, as the user will. Run as a module, it is that process."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from cluster.config.file import dump_config, load_config
from cluster.driver.experiment import prepare
from cluster.protocol.errors import InputError, RunError
from cluster.protocol.results import Finding, Hunt
from cluster.runtime import fatal
from cluster.search.isolated import try_isolated


def replay(hunt: Hunt) -> None:
    """Sets each new finding's `replayed`: whether its repro fails the same check there."""
    findings = [finding for finding in hunt.findings.values() if finding.is_new and finding.replayed is None]
    try:
        if findings and hunt.stopped != "interrupted":
            _replay(findings, hunt.warnings)
    except KeyboardInterrupt:  # the findings stand
        hunt.stopped = "interrupted"
    except (RunError, OSError) as error:
        hunt.warnings.append(f"the findings could not be replayed: {error}")


def _replay(findings: Sequence[Finding], warnings: list[str]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        repros = [Path(folder, f"{number}.yaml") for number in range(len(findings))]
        for path, finding in zip(repros, findings, strict=True):
            path.write_text(dump_config(finding.repro, defaults=False), "utf-8")
        command = [sys.executable, "-P", "-m", __name__, str(fatal.STUCK_S), *map(str, repros)]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        subprocess.run(command, env=environment, stdin=subprocess.DEVNULL, capture_output=True)
        for path, finding in zip(repros, findings, strict=True):
            if path.with_suffix(".json").exists():
                check = json.loads(path.with_suffix(".json").read_text())
            else:  # no other process can load it, as with a part that a script or a notebook defines
                warnings.append(f"no fresh process could run {finding.id}, so it was replayed in a fork")
                violation = try_isolated(finding.repro).violation
                check = violation and violation.check
            finding.replayed = check == finding.violation.check


def _main(stuck_s: str, *repros: str) -> None:
    fatal.STUCK_S = float(stuck_s)
    for repro in map(Path, repros):
        try:
            violation = try_isolated(prepare(load_config(repro)).config).violation
        except InputError:
            continue
        repro.with_suffix(".json").write_text(json.dumps(violation and violation.check))


if __name__ == "__main__":
    _main(*sys.argv[1:])
