"""`leak`: at rest, every block, pin, lease and slot is back. Timeouts are for `causes` to judge."""

from cluster.protocol.messages import Report
from cluster.protocol.results import Violation


def held(report: Report) -> str:
    """Empty when all is back."""
    return ", ".join(f"{name}: {count}" for name, count in report.holdings.items() if count)


def leaks(reports: dict[str, Report]) -> list[Violation]:
    return [
        Violation("leak", f"every request has ended, but {worker} still holds {held(report)}", worker=worker)
        for worker, report in reports.items()
        if held(report)
    ]
