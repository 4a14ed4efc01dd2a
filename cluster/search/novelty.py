"""Names the states that a run reached, so that the corpus can keep the runs that reached a new one."""

from collections.abc import Mapping, Sequence

from msgspec import Struct

from cluster.protocol.commands import Forward
from cluster.protocol.config import Config
from cluster.protocol.faults import Fault
from cluster.protocol.messages import Output, PushDone
from cluster.search.steps import OPERATIONS, Step

State = tuple[object, ...]


class Moment(Struct, frozen=True, gc=False):
    """When a state first held, and for whom."""

    at_ms: float
    request: int | None
    preempts: bool = False  # the run has a preemption


_ROUTINE = frozenset(["zero", "zero-done", "forward-done", "freed", "evicted"])
_RARE = frozenset(["preempted", "expired", "unconfirmed", "not-loaded", "stray"])


def features(config: Config) -> list[str]:
    """What a set-up has switched on or off."""
    engine, offload = config.engine, config.offload
    return [
        "colocated" if config.workers.colocated else config.transfer.mode,
        f"tier {offload.synchronous} {offload.first}" if offload.blocks else "no tier",
        *[group.kind for group in config.groups or ()],
        f"experts {config.capture_experts}",
        f"drafts {engine.draft_tokens > 0}",
        f"in flight {engine.steps_in_flight}",
        f"prefix cache {engine.prefix_cache}",
        config.transfer.on_failure,
        f"peers {config.workers.prefill > 1} {config.workers.decode > 1}",
        f"ranks {max(config.rank_counts.values()) > 1}",
        f"groups {min(2, len(config.groups or ()))}",
    ]


def moments(config: Config, steps: Sequence[Step], counters: Mapping[str, int]) -> dict[State, Moment]:
    """A state is one of these:

    - two steps in a row of one request, whether it waited long between them, and what it had under way;
    - a step, and a kind of copy that another request had under way on that worker;
    - a request's step after something rare had happened to it;
    - such a rare step under a feature of the set-up;
    - a step while a batch is wide, a request long or a worker old, by the order of magnitude;
    - a marked branch: by the order of magnitude of its count, beside another, or under a feature.
    """
    reached: dict[State, tuple[Step, int]] = {}
    setup = features(config)
    last: dict[int, tuple[str, int]] = {}
    lease_ns = config.transfer.lease_ns
    rare: dict[int, str] = {}
    scales: dict[str, list[State]] = {}
    running: dict[str, list[Step]] = {}
    for step in steps:
        what = step.what
        if what in _ROUTINE:
            continue
        name, detail = step.worker.name, step.detail
        if isinstance(detail, Forward):
            scales[name] = _scales(detail)
        elif isinstance(detail, Fault):
            what = f"{detail.kind} {detail.aim}"
        elif isinstance(detail, Output):
            what = f"ended {detail.finish}"
        elif isinstance(detail, PushDone) and detail.error:
            what = f"{what} by an error"
        under_way = running[name] = [
            s for s in running.get(name, ()) if not s.end or s.end.place > step.place
        ]
        for other in under_way if not step.requests else ():  # it befalls the whole worker
            for request in other.requests[:1]:  # the first layers of a step name none
                reached.setdefault((name[0], what, "beside", other.what), (step, request))
        for request in step.requests:
            own = frozenset([s.what for s in under_way if request in s.requests])
            before, since_ns = last.get(request, (None, step.at_ns))
            waited = (step.at_ns - since_ns > lease_ns // 4) + (step.at_ns - since_ns > lease_ns)
            reached.setdefault((name[0], before, what, waited, *sorted(own)), (step, request))
            for other in under_way:
                if other.what != "forward" and request not in other.requests:
                    reached.setdefault((name[0], what, "beside", other.what), (step, request))
            for scale in scales.get(name, ()) if what != "forward" else ():
                reached.setdefault((name[0], what, bool(own), *scale), (step, request))
            if request in rare:
                reached.setdefault((name[0], what, "after", rare[request]), (step, request))
            last[request] = what, step.at_ns
            if what in _RARE or "-failed" in what:
                rare[request] = what
                for feature in setup:
                    reached.setdefault((name[0], what, feature), (step, request))
        if what in OPERATIONS:
            under_way.append(step)
    preempts = bool(counters.get("preemptions"))
    states = {key: Moment(step.at_ns / 1e6, request, preempts) for key, (step, request) in reached.items()}
    midway = Moment(steps[len(steps) // 2].at_ns / 1e6 if steps else 0, None, preempts)
    marks = sorted(name for name, count in counters.items() if count and name.startswith("mark."))
    for place, mark in enumerate(marks):
        for beside in counters[mark].bit_length() // 2, *marks[:place], *setup:
            states[mark, beside] = midway
    return states


def _scales(step: Forward) -> list[State]:
    oldest = step.chunks[0] if step.chunks else None
    output = oldest.start - len(oldest.request.prompt) if oldest else 0
    sizes = ("wide", len(step.chunks) // 16), ("long", output // 32), ("old", step.op // 256)
    return [(name, size.bit_length()) for name, size in sizes if size > 0]
