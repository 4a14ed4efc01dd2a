"""Writes a hunt's folder: a summary and, for each finding, a config that replays it and its story."""

from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any, get_args

from cluster.config.file import dump_config
from cluster.driver.experiment import Experiment
from cluster.findings.ids import covers, full_id
from cluster.findings.severity import SEVERITIES, security_advice, severity_of
from cluster.findings.shipped import Shipped, looks_like
from cluster.findings.title import title_of
from cluster.interrupts import Interrupts
from cluster.protocol.results import Finding, Hunt, RunResult, Status
from cluster.report.exercised import untested_by_hunt
from cluster.report.folder import STILL_RUNNING, save_verdict, write_file, write_run
from cluster.report.opening import opening
from cluster.report.summary import Summary, summarize, titled
from cluster.subjects.registry import subject_for


def save_findings(folder: Path, experiment: Experiment, hunt: Hunt, wall_s: float) -> None:
    """While the hunt goes on: just the verdict and the repros, so that nothing that ends it loses them."""
    save_verdict(folder, summarize(experiment, _result(hunt, STILL_RUNNING), wall_s) | _totals(hunt))
    with suppress(OSError):  # `write_hunt` tries again, and says so if it cannot
        _write_repros(folder, hunt)


def write_hunt(folder: Path, experiment: Experiment, hunt: Hunt, wall_s: float) -> Summary:
    result = _result(hunt, hunt.stopped)
    lost = [
        f"{finding.id} was seen, but its repro does not replay in a fresh process: the code under test "
        "depends on something outside the scenario, such as a file, a server, the clock or the order of a set"
        for finding in hunt.findings.values()
        if finding.replayed is False
    ]
    if not (result.violations or result.stopped):
        result.stopped = lost.pop(0) if lost else untested_by_hunt(experiment.config, hunt)
    result.warnings += lost
    try:
        with Interrupts():
            _write_repros(folder, hunt)
    except OSError as error:
        result.warnings.append(f"cannot write the repros to {folder}: {error.strerror}")
    return write_run(folder, experiment, result, wall_s, **_totals(hunt))


def _result(hunt: Hunt, stopped: str | None) -> RunResult:
    return RunResult(
        records=[],
        violations=[finding.violation for finding in _failing(hunt)],
        faults=[],
        counters=hunt.coverage,
        warnings=_warnings(hunt),
        notices=hunt.notices,
        stopped=stopped,
        findings=len(hunt.findings),
    )


def _worst_first(findings: dict[str, Finding]) -> list[Finding]:
    return sorted(findings.values(), key=lambda finding: SEVERITIES.index(severity_of(finding.violation)))


def _failing(hunt: Hunt) -> list[Finding]:
    return [finding for finding in _worst_first(hunt.findings) if finding.fails_hunt]


def _files(hunt: Hunt) -> list[tuple[Finding, str, str]]:
    """Each finding with its repro and story. The new ones come first, in the order of `violations`."""
    findings = _worst_first(hunt.findings)
    new = sorted((each for each in findings if each.is_new), key=lambda each: not each.fails_hunt)
    known = [finding for finding in findings if finding.is_passed_over and not finding.on_base]
    on_base = [finding for finding in findings if finding.on_base]
    suffixes = ["", *[f"-{number}" for number in range(2, len(new) + 1)]]
    return [
        *[
            (finding, f"repro{end}.yaml", f"story{end}.txt")
            for finding, end in zip(new, suffixes, strict=False)
        ],
        *[(finding, f"known-{n}.yaml", f"known-{n}.txt") for n, finding in enumerate(known, 1)],
        *[(finding, f"base-{n}.yaml", f"base-{n}.txt") for n, finding in enumerate(on_base, 1)],
    ]


def _fixed_files(hunt: Hunt) -> list[tuple[Finding, str, str]]:
    fixed = enumerate(_worst_first(hunt.fixed), 1)
    return [(each, f"fixed-{n}.yaml", f"fixed-{n}.txt") for n, each in fixed]


def _write_repros(folder: Path, hunt: Hunt) -> None:
    for finding, repro, story in _files(hunt) + _fixed_files(hunt):
        if finding.saved != (repro, finding.repro):  # a worse finding takes the first name
            write_file(folder / repro, dump_config(finding.repro, defaults=False))
            finding.saved = repro, finding.repro
        lines = [*opening(_entry(finding, repro)), "", *finding.story]
        write_file(folder / story, "".join(f"{line}\n" for line in lines))
        if finding.log:
            write_file(folder / _log_name(repro), finding.log)


def _log_name(repro: str) -> str:
    return f"{repro.removesuffix('.yaml')}.log"


def _totals(hunt: Hunt) -> dict[str, Any]:
    """What all the scenarios did, under the keys of a run's summary, and in full."""
    coverage = hunt.coverage
    faults: Counter[str] = Counter()
    zeroing: dict[str, dict[str, int]] = {}
    for key, count in sorted(coverage.items()):
        match key.split("."):
            case ["fault", kind, _]:
                faults[kind] += count
            case ["zeroing", kind, what]:
                zeroing.setdefault(kind, {"zeroed": 0, "exempt": 0})[what] = count
    return {
        "violations": [titled(each.repro, each.violation) for each in _failing(hunt)],
        "scenarios": hunt.scenarios,
        "cut": hunt.cut,
        "refused": hunt.refusals.total(),
        "refusals": dict(hunt.refusals.most_common()),
        "findings": [_entry(finding, repro) for finding, repro, _ in _files(hunt)],
        "requests": {key: coverage[f"requests.{key}"] for key in ("submitted", *get_args(Status))},
        "faults": dict(faults),
        "zeroing": zeroing,
        "coverage": {key: coverage[key] for key in sorted(coverage) if not key.startswith("logged.")},
    } | _against_base(hunt)


def _against_base(hunt: Hunt) -> dict[str, Any]:
    if not (lines := hunt.changed_lines):
        return {}
    missed = [{"file": file, "line": line} for file, line in lines.missed]
    return {
        "changed_lines": {"total": lines.total, "ran": lines.total - len(missed), "missed": missed},
        "fixed": [_entry(finding, repro) for finding, repro, _ in _fixed_files(hunt)],
    }


def _entry(finding: Finding, repro: str) -> dict[str, Any]:
    config, violation, shipped = finding.repro, finding.violation, looks_like(finding)
    return {
        "id": full_id(finding.id, config),
        "title": title_of(config, violation),
        "severity": severity_of(violation),
        "connectors": subject_for(config).connectors(config),
        "matches": shipped and shipped.name,
        "shipped": shipped and _of_shipped(shipped),
        "security": security_advice(config, violation) if finding.is_new else "",
        "known": finding.known,
        "below_severity": finding.is_mild,
        "documented_limit": finding.is_limit,
        "on_base": finding.on_base,
        "shipped_repro": finding.shipped_repro,
        "needs": None if finding.needs is None else list(finding.needs),
        "cause": f"{finding.violation.check}: {finding.violation.message}",
        "first_scenario": finding.number,
        "scenarios": finding.count,
        "repro": repro,
        "log": _log_name(repro) if finding.log else None,
        "shrunk": finding.shrunk,
        "replayed": finding.replayed,
        "confirmed": None,  # a key of the format, from when a worker could be modelled
        "story": finding.story,
    }


def _of_shipped(shipped: Shipped) -> dict[str, Any]:
    fails = shipped.fails
    patch = shipped.patch and str(shipped.patch)
    return {"title": fails.title, "threads": list(fails.threads), "fixed_in": fails.fixed_in, "patch": patch}


def _warnings(hunt: Hunt) -> list[str]:
    if any(finding.is_new for finding in hunt.findings.values()):
        return list(hunt.warnings)
    return hunt.warnings + [
        f"known finding {name} was not seen"
        for name in sorted(hunt.expected)
        if not any(covers(name, finding.id, finding.repro) for finding in hunt.findings.values())
    ]
