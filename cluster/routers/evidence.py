"""Turns a problem into a violation that shows the call and its legs, as `curl` commands."""

import json
import shlex
from collections.abc import Iterator, Mapping

from cluster.protocol.results import CaseViolation
from cluster.routers.checks import Problem
from cluster.routers.client import Json, Reply
from cluster.routers.history import Call, Leg

SHIPPED_REPROS = {
    "handoff-of-another-prompt": "vllm-two-prompts",
    "handoff-of-another-choice": "vllm-choices-share-lease",
    "lease-of-another-choice": "vllm-choices-share-lease",
    "unexplained-expiry-of-a-choice": "vllm-choice-keeps-lease",
    "handoff-of-a-repeated-leg": "vllm-retry-released-handoff",
    "lease-of-a-repeated-leg": "vllm-retry-released-handoff",
}
"""By rule, the findings in vLLM that the simulator shows too."""

_TROUBLES = {
    "refused": "kvrig refused it",
    "reset": "kvrig reset its connection",
    "killed": "kvrig killed the server",
}
# A router may put a key from its environment into the last two, and these servers ask for none.
_HIDDEN_HEADERS = ("accept", "content-type", "user-agent", "authorization", "x-api-key")
_LONGEST_BODY = 4000


def violation(case: str, problem: Problem, call: Call | None, log: list[str] | None = None) -> CaseViolation:
    request, repro = problem.request, SHIPPED_REPROS.get(problem.rule)
    misread = request.misread if request and problem.check == "content" else None
    return CaseViolation(
        problem.check,
        problem.message,
        request=call.index if call else None,
        worker=request.worker if request else None,
        block=misread.block if misread else None,
        position=misread.position if misread else None,
        history=(*(story(call) if call else ()), *(["Its log ends:", *log] if log else ())),
        note=f"The {problem.at_fault} is at fault ({problem.check}/{problem.rule})."
        + (f" `kvrig run {repro}` shows it with no router." if repro else ""),
        rule=problem.rule,
        case=case,
        at_fault=problem.at_fault,
        matches=repro,
    )


def story(call: Call) -> Iterator[str]:
    ends = {"hung-up": "it hung up", "no-progress": "it gave up waiting"}
    yield f"The client called the router, and {ends.get(call.end or '') or f'got {_outcome(call.reply)}'}:"
    yield _curl(f"$ROUTER{call.path}", call.headers, call.body)
    for leg in call.legs:
        yield f"The router called {leg.worker}, and {_fate(leg)}:"
        yield _curl(f"${leg.role.upper()}{leg.path}", leg.headers, leg.body)


def _fate(leg: Leg) -> str:
    if leg.trouble:
        return _TROUBLES[leg.trouble]
    fate = f"got {_outcome(leg.reply)}" if leg.delivered else "waited" if leg.is_open else "hung up"
    return f"{fate}. kvrig delivered it twice" if leg.repeated else fate


def _outcome(reply: Reply) -> str:
    return reply.answer.error or "HTTP 200"


def _shown(headers: Mapping[str, str]) -> dict[str, str]:
    return {key: value for key, value in headers.items() if key.lower() not in _HIDDEN_HEADERS}


def _curl(url: str, headers: Mapping[str, str], body: Json) -> str:
    """The URL stays out of single quotes, since it starts with a variable."""
    variable, slash, path = url.partition("/")
    own = [f"{key}: {value}" for key, value in _shown(headers).items()]
    text = json.dumps(body)
    if len(text) > _LONGEST_BODY:
        text = f"{text[:_LONGEST_BODY]}... (calls.jsonl has all of it)"
    options = [word for header in own for word in ("-H", header)]
    return f'  curl "{variable}"{shlex.quote(slash + path)} {shlex.join([*options, "--json", text])}'


def record(case: str, call: Call) -> Json:
    """A row of `calls.jsonl`."""

    def exchange(sent: Call | Leg) -> Json:
        asked = {"path": sent.path, "headers": _shown(sent.headers), "body": sent.body}
        return asked | {"status": sent.reply.status, "reply": sent.reply.data.decode(errors="replace")}

    legs = [{"worker": leg.worker, "fate": _fate(leg)} | exchange(leg) for leg in call.legs]
    leases = [lease.state for lease in call.leases]
    return {"case": case, "end": call.end, **exchange(call), "legs": legs, "leases": leases}
