"""Decides whether an injected fault explains a stray completion, a timeout or a failed request."""

from collections import defaultdict
from typing import Literal

from cluster.protocol.faults import Fault
from cluster.protocol.results import Check, Violation

Symptom = Literal["stray", "expiry", "failure", "abort"]
_CHECKS: dict[Symptom, Check] = {
    "stray": "completion",
    "expiry": "leak",
    "failure": "outcome",
    "abort": "outcome",
}


def explained_by(fault: Fault) -> set[Symptom]:
    """What a fault can do to its own request."""
    if fault.kind in ("delay", "drop") and fault.aim != "completion":
        return {"stray", "expiry", "failure"}
    if fault.kind == "transfer_fail":  # at `decode` it can be a late report on a load that has ended
        return {"failure", "stray"} if fault.point == "decode" else {"failure"}
    own: dict[str, set[Symptom]] = {
        "abort": {"abort"},
        "error": {"failure"},
        "reject": {"failure"},
        "retry": {"abort", "stray", "failure"},
        "duplicate": {"stray"},
        "delay": {"stray"},
    }
    return own.get(fault.kind, set())


class Causes:
    """A symptom can reach the driver before its cause, by another worker, so the verdict waits for rest."""

    def __init__(self) -> None:
        self.outage = False  # a node or link failed from outside: that can explain anything but an abort
        self._excused: defaultdict[int | None, set[Symptom]] = defaultdict(set)
        self._suspects: list[tuple[Symptom, int | None, str, str]] = []
        self._began_ns: dict[int, int] = {}
        self._disturbed_until_ns = -1

    def began(self, request: int, now_ns: int) -> None:
        self._began_ns.setdefault(request, now_ns)

    def excuse(self, request: int, symptoms: set[Symptom]) -> None:
        self._excused[request] |= symptoms
        # A message can be so late that its worker no longer remembers whose it was.
        self._excused[None] |= symptoms

    def disturbed(self, until_ns: int) -> None:
        """A worker is frozen or down. That can hurt any request that begins before it is back."""
        self._disturbed_until_ns = max(self._disturbed_until_ns, until_ns)

    def saw(self, symptom: Symptom, request: int | None, worker: str, message: str) -> None:
        began_ns = 0 if request is None else self._began_ns.get(request, 0)
        if symptom == "abort" or began_ns > self._disturbed_until_ns:
            self._suspects.append((symptom, request, worker, message))

    def unexplained(self) -> list[Violation]:
        return [
            Violation(_CHECKS[symptom], f"{message}, which no injected fault explains", request, worker)
            for symptom, request, worker, message in self._suspects
            if symptom not in self._excused[request] and (symptom == "abort" or not self.outage)
        ]
