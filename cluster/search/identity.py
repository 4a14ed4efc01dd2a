"""Names a finding by the rule that broke and the operations that led to it.

An id has no line, block, request or worker in it, and nothing that the cause leaves to chance, such as
which request was given a freed block next. It knows of no bug and no subject.
"""

import re
from collections.abc import Sequence

from cluster.protocol.layout import Layout
from cluster.protocol.messages import Output, PushDone
from cluster.protocol.results import RunResult, Violation
from cluster.search.bad_reads import bad_read_id
from cluster.search.races import race_name
from cluster.search.steps import FILLS, Step, choice_of, steps_of

_MOST_WORDS = 10
_PLACES = {  # by a request's last such step, the least ordinary first
    **dict.fromkeys(
        ["not-loaded", "unconfirmed", *[f"{what}-failed" for what in FILLS]], "after-failed-load"
    ),
    **dict.fromkeys(FILLS, "in-load"),
    **{f"{what}-done": "after-load" for what in FILLS},
    "preempted": "after-running",
    "forward": "after-running",
    "arrived": "in-queue",
}


def finding_id(result: RunResult, steps: Sequence[Step], layout: Layout) -> str:
    """Of the run's first violation. Those after it may be its effects."""
    violation = result.violations[0]
    rule = violation.rule or _words(violation.message)
    match violation.check:
        case "crash":
            return f"crash/{_crash(violation) or rule}"
        case "race":
            return f"race/{violation.rule or race_name(violation, steps, layout) or rule}"
        case "content" | "zeroing" if not violation.rule:
            return bad_read_id(violation, steps, layout)
        case "publish" if rule.endswith("too-soon"):
            return f"publish/{rule}{_publisher(violation, steps)}"
        case "progress" if not violation.rule:
            stuck = [record.request for record in result.records if record.status is None]
            if any(choice_of(steps_of(steps, request)) for request in stuck):
                return "progress/stuck-with-a-choice"
            return f"progress/stuck{_place(steps, stuck)}"
        case "leak" if rule in ("blocks", "unexplained-expiry") and violation.request is not None:
            return f"leak/{rule}{_fate(steps, violation.request)}"
        case "outcome" if rule == "unexplained-failure" and violation.request is not None:
            if choice_of(steps_of(steps, violation.request)):
                return f"outcome/{rule}-of-a-choice"
            return f"outcome/{rule}{_place(steps, [violation.request])}"
    return f"{violation.check}/{rule}"


def _words(message: str) -> str:
    """For a violation that names no rule: the start of its message, less all that has a number in it."""
    text = re.sub(r"\(.*?\)|\S*\d\S*|\b(full|private_window|window|ring)\b", " ", message.lower())
    return "-".join(re.findall("[a-z]+", text)[:_MOST_WORDS])


def _crash(violation: Violation) -> str | None:
    place = re.search(r"(\w+) at (?:\S*/)?(\w+)\.py:\d+ in <?(\w+)", violation.message)
    return place and f"{place[1]}-in-{place[2]}.{place[3]}"


def _publisher(violation: Violation, steps: Sequence[Step]) -> str:
    """What had become of the request, since each way to end has its own code."""
    own = steps_of(steps, violation.request, violation.worker)
    match next((step.detail for step in own if step.what in ("arrived", "ended")), None):
        case Output(finish="abort" | "error") | PushDone(token=None):
            return "-at-cancel"
        case Output() | PushDone():
            return "-at-finish"
    return ""


def _place(steps: Sequence[Step], requests: Sequence[int]) -> str:
    """Where these requests had got to. Those in an ordinary place may only queue behind the others."""
    reached = {
        next((_PLACES[s.what] for s in steps_of(steps, r) if s.what in _PLACES), None) for r in requests
    }
    places = [place for place in dict.fromkeys(_PLACES.values()) if place in reached]
    return "-and".join(f"-{place}" for place in [p for p in places if p.endswith("load")] or places[:1])


def _fate(steps: Sequence[Step], request: int) -> str:
    if choice_of(steps_of(steps, request)):
        return "-of-a-choice"
    ends = {s.detail.finish for s in steps_of(steps, request) if isinstance(s.detail, Output)}
    return "-of-cancelled-request" if ends & {"abort", "error"} else ""
