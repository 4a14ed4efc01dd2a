"""The lines that a finding or a violation opens with, from its entry in a summary of any age."""

from typing import Any


def is_new(finding: dict[str, Any]) -> bool:
    return not why_passed_over(finding)


def why_passed_over(finding: dict[str, Any]) -> str:
    reasons = {
        "on_base": "on the base too",
        "documented_limit": "a limit that the engine documents",
        "known": "known",
        "below_severity": "milder than --severity",
    }
    return next((words for key, words in reasons.items() if finding.get(key)), "")


def heading(entry: dict[str, Any]) -> str:
    return f"[{entry['severity']}] {entry['title']}" if "title" in entry else entry.get("id", "A finding")


def opening(finding: dict[str, Any]) -> list[str]:
    """The first line is its heading."""
    lines = [heading(finding)]
    if (needs := finding.get("needs")) is not None:
        lines.append(f"Needs: {'; '.join(needs) or 'nothing beyond the defaults'}")
    if shipped := finding.get("shipped"):
        lines.append(f"Looks like {finding['matches']}: {shipped['title']}")
        lines += [f"  Fixed in {shipped['fixed_in']}"] * bool(shipped["fixed_in"])
        lines += [f"  Upstream: {thread}" for thread in shipped["threads"]]
        lines += [f"  Patch: {shipped['patch']}"] * bool(shipped["patch"])
    elif "matches" in finding and finding["connectors"]:  # none is shipped for kvrig's own engine
        lines.append("New: it matches no finding that kvrig ships")
    lines += [finding["security"]] if finding.get("security") else []
    return [*lines, f"Id: {finding.get('id', 'none')}, {_where(finding)}"]


def in_one_line(finding: dict[str, Any], standing: str = "") -> str:
    """For one that does not fail the hunt. Its scenario is not shrunk, so its title would say little."""
    severity = f"[{finding['severity']}] " if "severity" in finding else ""
    like = f", which looks like {finding['matches']}" if finding.get("matches") else ""
    standing = standing or why_passed_over(finding)
    name = finding.get("id", "A finding")
    return f"{standing[0].upper()}{standing[1:]}: {severity}{name}{like}, {_where(finding)}"


def as_fixed(finding: dict[str, Any]) -> str:
    return in_one_line(finding, "fixed by the change")


def _where(finding: dict[str, Any]) -> str:
    where = f"in scenario {finding['first_scenario']}"
    if finding.get("shipped_repro"):
        where += f" (the shipped repro {finding['shipped_repro']})"
    if finding["scenarios"] > 1:
        where += f" and {finding['scenarios'] - 1:,} more"
    repro = "shrunk to" if finding.get("shrunk", True) else "not fully shrunk:" if is_new(finding) else "see"
    where += f"; {repro} {finding['repro']}"
    if (confirmed := finding.get("confirmed")) is not None:  # in a folder of format 1
        where += f" ({'confirmed' if confirmed else 'NOT confirmed'} on the real worker)"
    return where + " (does NOT replay)" * (finding.get("replayed") is False)
