"""Tells, in a few numbered lines, how a scenario came to its violation."""

from collections.abc import Collection, Sequence
from itertools import groupby, islice, takewhile
from operator import eq

from msgspec.structs import replace

from cluster.protocol.commands import (
    Admitted,
    Copy,
    Evicted,
    Expired,
    Forward,
    Freed,
    LoadEnded,
    Preempted,
    Served,
    Stray,
    Zero,
)
from cluster.protocol.config import Config
from cluster.protocol.events import CopyDone, WorkerLost
from cluster.protocol.faults import Fault, StruckCall
from cluster.protocol.ids import Memory
from cluster.protocol.layout import Layout
from cluster.protocol.messages import Output, PeerDied, PushDone, PushRequest, Release, Released, Submit
from cluster.protocol.results import Violation
from cluster.search.races import racing, touches
from cluster.search.steps import OPERATIONS, Step
from cluster.search.wording import (
    SLOW_S,
    clock_speed,
    delays_in_words,
    duration,
    fault_length,
    moment,
    story_speed,
)
from cluster.subjects.registry import subject_for

_STEPS = 23
_FEW_REQUESTS = 2  # a shrunk repro has no request to spare
_ROUTINE = ("zero", "forward", "admitted", "freed", "evicted", "released", "confirmed")
_TURNING_POINTS = ("arrived", "ended", "preempted", "expired")
_MOST_RUNS = 8  # of blocks in a line


def tell(
    config: Config, layout: Layout, steps: Sequence[Step], violation: Violation, sequel: Sequence[str] = ()
) -> list[str]:
    """The first line has the sizes. The violation is the last, but for the `sequel`."""
    lines = [
        _sizes(config, layout, story_speed(config, violation)),
        *steps_to(config, layout, steps, violation),
        in_words(violation),
        *sequel,
    ]
    return [f"{number:2}. {line}" for number, line in enumerate(lines, 1)]


def in_words(violation: Violation) -> str:
    return f"{violation.check} violation: {violation.message}{violation.note and '. '}{violation.note}"


def steps_to(
    config: Config,
    layout: Layout,
    steps: Sequence[Step],
    violation: Violation,
    start: int = 0,
    most: int = _STEPS,
) -> list[str]:
    """Those from `start` on that bear most on the violation."""
    pair = racing(violation, steps, layout) if violation.check == "race" else None
    remarks = {pair[0].place: "  <- still under way", pair[1].place: "  <- races with it"} if pair else {}
    steps, speed = _without_echoes(steps, remarks), story_speed(config, violation)
    blocks = _blocks_at_fault(steps, violation)
    on_block = [s for s in steps if _involves(s, blocks.get(s.worker.name), layout)][-_STEPS // 2 :]
    concerned = {
        violation.request,
        violation.kv_of,
        *[s.requests[0] for s in on_block if len(s.requests) == 1],
    }
    if len(everyone := {request for step in steps for request in step.requests}) <= _FEW_REQUESTS:
        concerned |= everyone
    places = {step.place for step in on_block}

    def weight(step: Step) -> tuple[int, int]:
        """The latest win among equals."""
        own = not concerned.isdisjoint(step.requests)
        if step.place in remarks or step.what == "fault":
            return 5 + (own or step.place in remarks), step.place
        if step.place in places or (own and step.what in _TURNING_POINTS):
            return 4, step.place
        return 2 * own + (step.what not in _ROUTINE), step.place

    def line(step: Step) -> str:
        block = blocks.get(step.worker.name)
        writes = isinstance(step.detail, Forward) and block is not None and touches(step, block, layout)
        more = f", which writes block {block}" if writes else _length(config, step)
        more += _shared_prefix(step, steps, concerned, layout.block_size)
        remark = remarks.get(step.place, "")
        return f"{moment(speed, step.at_ns):>11}  {step.worker}: {_words(step)}{more}{remark}"

    weightiest = sorted((step for step in steps if step.place >= start), key=weight, reverse=True)
    told = sorted(islice(filter(_words, weightiest), most), key=lambda step: step.place)
    ends = {step.end.place for step in told if step.end}
    return [
        line(step)
        for step in told
        if not step.what.endswith("-done") or step.place in ends or weight(step)[0] > 1
    ]


def _without_echoes(steps: Sequence[Step], kept: Collection[int]) -> list[Step]:
    """A copy is told once, though it may go layer by layer and rank by rank, and both its ends see it."""
    echoes: set[int] = set()
    firsts: dict[object, Step] = {}
    for step in steps:
        if isinstance(copy := step.detail, Copy) and step.place not in kept:
            pages = copy.source, copy.source_blocks, copy.target, copy.target_blocks, step.requests
            first = firsts.setdefault(pages, step)
            if first.end and first.end.at_ns < step.at_ns and first.worker == step.worker:
                firsts[pages] = step  # it is made again
            elif first is not step and not (step.end and step.end.what.endswith("failed")):
                echoes |= {step.place, (step.end or step).place}
    return [step for step in steps if step.place not in echoes]


def _blocks_at_fault(steps: Sequence[Step], violation: Violation) -> dict[str | None, int]:
    """By worker: the violation's block, and the peer's block that was last copied into it."""
    if violation.block is None:
        return {}
    for step in reversed(steps):
        if isinstance(copy := step.detail, Copy) and copy.source.tier == copy.target.tier == "pool":
            sources = dict(zip(copy.target_blocks, copy.source_blocks, strict=True))
            if copy.target.owner.name == violation.worker and violation.block in sources:
                return {copy.source.owner.name: sources[violation.block], violation.worker: violation.block}
    return {violation.worker: violation.block}


def _shared_prefix(step: Step, steps: Sequence[Step], among: Collection[int | None], least: int) -> str:
    """Of a request that arrives, with the earlier one that is most like it."""
    if not isinstance(step.detail, Submit) or step.detail.handoff:
        return ""
    own = step.detail.request
    earlier = [
        each.detail.request for each in steps if each.place < step.place and isinstance(each.detail, Submit)
    ]
    shared = {
        other.id: sum(takewhile(bool, map(eq, own.prompt, other.prompt)))
        for other in earlier
        if other.id != own.id and other.id in among
    }
    nearest = max(shared, key=shared.__getitem__, default=None)
    if nearest is None or shared[nearest] < least:
        return ""
    return f", and shares {shared[nearest]} tokens of prefix with request {nearest}"


def _length(config: Config, step: Step) -> str:
    if isinstance(step.detail, Fault):
        length = fault_length(config, step.detail)
        return f", which {length}" if length else ""
    ms = (step.end.at_ns - step.at_ns) / 1e6 if step.end and step.what in OPERATIONS else 0
    return f", which takes {duration(config, ms)}" if ms * clock_speed(config) >= 1000 * SLOW_S else ""


def _involves(step: Step, block: int | None, layout: Layout) -> bool:
    if block is None:
        return False
    return block in getattr(step.detail, "blocks", ()) or touches(step, block, layout) is not None


def _sizes(config: Config, layout: Layout, speed: float) -> str:
    engine = config.engine
    groups = ", ".join(f"{g.kind} of {g.window}" if g.window else g.kind for g in layout.groups)
    parts = [
        f"Each pool has {engine.blocks:,} block{'s' * (engine.blocks > 1)} of {layout.block_size} tokens",
        f"model: {config.model}" if subject_for(config).has_own_layers(config) else "",
        f"groups: {groups}",
        f"steps of at most {engine.max_batched_tokens} tokens, {engine.steps_in_flight} in flight",
        f"up to {engine.draft_tokens} drafts" if engine.draft_tokens else "",
        f"an offload tier of {config.offload.blocks} blocks" if config.offload.blocks else "",
        *delays_in_words(config),
        f"times are on the engine's clock, {speed:g} times the repro's" if speed != 1 else "",
    ]
    return "; ".join(filter(None, parts))


def _blocks(blocks: Sequence[int]) -> str:
    runs = [
        [block for _, block in run] for _, run in groupby(enumerate(blocks), lambda each: each[1] - each[0])
    ]
    parts = [f"{run[0]}-{run[-1]}" if len(run) > 2 else ", ".join(map(str, run)) for run in runs]
    more = sum(map(len, runs[_MOST_RUNS:]))
    shown = ", ".join(parts[:_MOST_RUNS]) + f" and {more} more" * bool(more)
    return f"block {shown}" if len(blocks) == 1 else f"blocks {shown}" if blocks else "no blocks"


def _words(step: Step) -> str | None:
    """None for a step that tells nothing."""
    request = f"request {step.requests[0]}" if step.requests else "a request"
    again = " (reported again)" if step.what == "reported-again" else ""
    match step.detail:
        case Submit(handoff=handoff, choice=choice) if handoff and choice and choice.number:
            return f"{request} arrives in the same call, which carries only the first one's hand-off"
        case Submit(request=asked, handoff=handoff):
            stops = ", with stop tokens" * bool(asked.stop_tokens)
            sizes = f"(prompt length {len(asked.prompt)}, at most {asked.max_tokens} output tokens{stops})"
            return f"{request} arrives {f'with lease {handoff.lease}' if handoff else sizes}"
        case PushRequest(load=load, targets=targets) if step.what != "arrived":
            blocks = [block for group in targets for block in group.values()]
            return (
                f"asks for {request} to be pushed{f' into {_blocks(blocks)}' if blocks else ''} (push {load})"
            )
        case Served(where, _, blocks):
            return f"{request} hits {_blocks(blocks)} of the {'pool' if where == 'pool' else 'offload tier'}"
        case Admitted(_, tokens, only_promised=True):
            return f"{request} stops waiting for its load of {tokens} tokens"
        case Admitted(_, tokens) if tokens:
            return f"{request} runs with the KV of {tokens} tokens in place"
        case Preempted():
            return f"preempts {request}"
        case LoadEnded(load, ok=False):
            return f"gives up load {load} of {request}"
        case Freed(blocks):
            return f"frees {_blocks(sorted(blocks))}"
        case Evicted(blocks):
            pool, tier = [block for block in blocks if block >= 0], [~block for block in blocks if block < 0]
            parts = [f"{_blocks(pool)} from the prefix cache"] * bool(pool)
            return "evicts " + " and ".join(parts + [f"{_blocks(tier)} from the offload tier"] * bool(tier))
        case Zero(op, blocks, drafting=True):
            return f"queues the drafter's pass (op {op}), which writes {_blocks(blocks)}"
        case Zero(op, blocks) if blocks:  # one with none carries the first layers of a step
            return f"queues zeroing (op {op}) of {_blocks(blocks)}"
        case Forward(op, chunks):
            parts = [f"request {c.request.id} at {c.start}..{c.start + len(c.tokens) - 1}" for c in chunks]
            more = f" and {len(parts) - 4} more" * (len(parts) > 4)
            return f"queues a forward pass (op {op}): {', '.join(parts[:4])}{more}"
        case Copy() as copy:
            ends = [(copy.source, copy.source_blocks), (copy.target, copy.target_blocks)]
            read, written = [_blocks(b) + f" of {end}" * (end != Memory(step.worker)) for end, b in ends]
            verb = "is written by" if step.what == "awaited-push" else "starts"
            return f"{verb} copy {copy.transfer} for {request}, from {read} into {written}"
        case PushDone(load=load, ok=ok) if step.what == "ended":
            return f"{'has finished' if ok else 'gives up'} push {load} of {request}"
        case CopyDone(transfer, ok) | PushDone(load=transfer, ok=ok):
            return f"hears that copy {transfer} {'is complete' if ok else 'has failed'}{again}"
        case Release(lease):
            return f"hears that lease {lease} is released"
        case Released(load, held):
            return f"hears that the lease of load {load} {'held' if held else 'did not hold'}"
        case Expired(lease):
            return f"lease {lease} of {request} runs out"
        case Stray(side, transfer):
            return f"skips a stray {side} completion for {transfer}"
        case Output(handoff=handoff) if handoff:
            return f"hands {request} off under lease {handoff.lease}"
        case Output() as output:
            return f"{request} ends: {output.error or output.finish}"
        case StruckCall() as fault:
            return f"FAULT {fault.kind} of `{fault.call}`"
        case Fault() as fault:
            return f"FAULT {replace(fault, for_ms=0)}{f', on {request}' if step.requests else ''}"
        case PeerDied(peer):
            return f"hears that {peer} is dead"
        case WorkerLost():
            return "is dead"
    return None
