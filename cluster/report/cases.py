"""Words the cases of a run with a router, once for both the terminal and the HTML report."""

from typing import Any

HEADER = ("Case", "Result", "Findings")


def case_rows(summary: dict[str, Any]) -> list[list[str]]:
    return [[case["name"], _result(case), "\n".join(case["findings"])] for case in summary.get("cases", ())]


def _result(case: dict[str, Any]) -> str:
    if not case["findings"]:
        return "ok" if case["ok"] else "not run"
    return "\n".join(f"{'known' if case['ok'] else 'FAILED'} ({party})" for party in case["at_fault"])
