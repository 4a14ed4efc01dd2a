"""Turns a summary into test cases: one for the command, and one for each finding."""

import re
from typing import Any, Literal, NamedTuple

from cluster.report.facts import violation_place
from cluster.report.opening import as_fixed, heading, is_new, opening, why_passed_over
from cluster.report.summary import Summary, exit_status, verdict

Result = Literal["passed", "failure", "error", "skipped"]

_FRAME = re.compile(r"(.+):(\d+) in \S+")
_RAISED_AT = re.compile(r" at (\S+):(\d+) in ")


class Case(NamedTuple):
    name: str
    result: Result
    message: str
    details: str = ""
    stack: tuple[tuple[str, int], ...] = ()  # files and lines of the code under test, the innermost first


def cases_of(summary: Summary) -> list[Case]:
    """The command's own case is first. It passes only if the command exits with 0."""
    status, violations = exit_status(summary), summary["violations"]
    result: Result = "passed" if status == 0 else "failure" if status == 1 else "error"
    remarks = [f"warning: {each}" for each in summary.get("warnings", ())]
    remarks += [as_fixed(each) for each in summary.get("fixed", ())]
    remarks += [f"note: {each}" for each in summary.get("notices", ())]
    if "findings" not in summary:
        details = "\n\n".join([*map(_in_words, violations), *remarks])
        message = f"{verdict(summary)}: {violations[0]['message']}" if violations else verdict(summary)
        return [Case("verdict", result, message, details, _stack(violations[0]) if violations else ())]
    by_cause = {f"{each['check']}: {each['message']}": each for each in violations}
    findings = [_finding(each, by_cause.get(each["cause"])) for each in summary["findings"]]
    return [Case("verdict", result, verdict(summary), "\n".join(remarks)), *findings]


def stopped_by(cause: str) -> list[Case]:
    """For a command that reached no verdict."""
    return [Case("verdict", "error", f"INCOMPLETE: {cause}")]


def _finding(finding: dict[str, Any], violation: dict[str, Any] | None) -> Case:
    """One that the summary does not list among its violations did not fail the hunt."""
    details = "\n".join([*opening(finding), *finding["story"]])
    if violation and is_new(finding) and finding["replayed"] is not False:
        details += f"\n\n{_in_words(violation)}"
        message = f"{heading(finding)}\n{finding['cause']}"
        return Case(finding["id"], "failure", message, details, _stack(violation))
    why = why_passed_over(finding) or "does not replay"
    return Case(finding["id"], "skipped", f"{why}: {finding['cause']}", details)


def _in_words(violation: dict[str, Any]) -> str:
    place = violation_place(violation)
    history = [f"    {line}" for line in violation["history"]]
    title = f"{violation['check']}{place and f' ({place})'}"
    lines = [heading(violation)] if "title" in violation else []
    lines += [title, violation["message"], *history, violation["note"], violation.get("security", "")]
    return "\n".join(filter(None, lines))


def _stack(violation: dict[str, Any]) -> tuple[tuple[str, int], ...]:
    """A crash in a worker of the built-in engine has its place in its message alone."""
    frames = [*map(_FRAME.fullmatch, reversed(violation["history"])), _RAISED_AT.search(violation["message"])]
    return tuple((frame[1], int(frame[2])) for frame in frames if frame)
