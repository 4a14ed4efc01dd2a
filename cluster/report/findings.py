"""Writes what a hunt found: for each finding, a config that replays it and its story."""

from pathlib import Path
from typing import Any

from cluster.inputs.config_file import dump_config
from cluster.protocol.results import Finding
from cluster.report.folder import write_file


def write_findings(folder: Path, findings: list[Finding]) -> list[dict[str, Any]]:
    """Returns their entries for the summary. The first is `repro.yaml`, the next `repro-2.yaml`."""
    entries = []
    for number, finding in enumerate(findings, 1):
        suffix = f"-{number}" if number > 1 else ""
        write_file(folder / f"repro{suffix}.yaml", dump_config(finding.repro, defaults=False))
        write_file(folder / f"story{suffix}.txt", "".join(f"{line}\n" for line in finding.story))
        entries.append(
            {
                "cause": finding.cause,
                "first_scenario": finding.number,
                "scenarios": finding.count,
                "repro": f"repro{suffix}.yaml",
                "story": finding.story,
            }
        )
    return entries
