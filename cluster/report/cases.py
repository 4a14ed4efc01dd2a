"""Words the cases of a run with a router, once for both the terminal and the HTML report."""

from typing import Any

HEADER = ("Case", "Result", "At fault", "Findings")


def case_rows(summary: dict[str, Any]) -> list[list[str]]:
    return [
        [
            case["name"],
            {True: "known" if case["known"] else "ok", False: "FAILED", None: "not run"}[case["ok"]],
            ", ".join(case["at_fault"]),
            "\n".join(case["findings"]),
        ]
        for case in summary.get("cases", ())
    ]
