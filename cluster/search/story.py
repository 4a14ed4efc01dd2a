"""Tells, in a few numbered lines, how a scenario came to its violation."""

from collections.abc import Sequence
from itertools import islice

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
from cluster.protocol.faults import Fault
from cluster.protocol.ids import Memory
from cluster.protocol.layout import Layout
from cluster.protocol.messages import Output, PeerDied, PushDone, PushRequest, Release, Released, Submit
from cluster.protocol.results import Violation
from cluster.search.races import racing, touches
from cluster.search.steps import Step
from cluster.subjects.registry import subject_for

_STEPS = 23
_ROUTINE = ("zero", "forward", "admitted", "freed", "evicted", "released", "confirmed")


def tell(config: Config, layout: Layout, steps: Sequence[Step], violation: Violation) -> list[str]:
    """The first line has the sizes, and the last is the violation."""
    pair = racing(violation, steps, layout) if violation.check == "race" else None
    remarks = {pair[0].place: "  <- still under way", pair[1].place: "  <- races with it"} if pair else {}
    here = (step for step in steps if step.worker.name == violation.worker)
    on_block = [step for step in here if _involves(step, violation.block, layout)][-_STEPS // 2 :]
    concerned = {violation.request, *[step.requests[0] for step in on_block if len(step.requests) == 1]}
    places = {step.place for step in on_block}

    def weight(step: Step) -> tuple[int, int]:
        """The latest win among equals."""
        own = not concerned.isdisjoint(step.requests)
        if step.place in remarks or step.what == "fault":
            return 4 + (own or step.place in remarks), step.place
        if step.place in places:
            return 3, step.place
        return 2 * own + (step.what not in _ROUTINE), step.place

    told = list(islice(filter(_words, sorted(steps, key=weight, reverse=True)), _STEPS))
    lines = [
        _sizes(config, layout),
        *[
            f"{step.at_ns / 1e6:8.1f} ms  {step.worker}: {_words(step)}{remarks.get(step.place, '')}"
            for step in sorted(told, key=lambda step: step.place)
        ],
        f"{violation.check} violation: {violation.message}{violation.note and '. '}{violation.note}",
    ]
    return [f"{number:2}. {line}" for number, line in enumerate(lines, 1)]


def _involves(step: Step, block: int | None, layout: Layout) -> bool:
    if block is None:
        return False
    return block in getattr(step.detail, "blocks", ()) or touches(step, block, layout) is not None


def _sizes(config: Config, layout: Layout) -> str:
    engine = config.engine
    groups = ", ".join(f"{g.kind} of {g.window}" if g.window else g.kind for g in layout.groups)
    parts = [
        f"Each pool has {engine.blocks} block{'s' * (engine.blocks > 1)} of {layout.block_size} tokens",
        f"model: {config.model}" if subject_for(config).has_own_layers(config) else "",
        f"groups: {groups}",
        f"steps of at most {engine.max_batched_tokens} tokens, {engine.steps_in_flight} in flight",
        f"up to {engine.draft_tokens} drafts" if engine.draft_tokens else "",
        f"an offload tier of {config.offload.blocks} blocks" if config.offload.blocks else "",
    ]
    return "; ".join(filter(None, parts))


def _blocks(blocks: Sequence[int]) -> str:
    shown = ", ".join(map(str, blocks[:8])) + (", ..." if len(blocks) > 8 else "")
    return f"block {shown}" if len(blocks) == 1 else f"blocks {shown}" if blocks else "no blocks"


def _words(step: Step) -> str | None:
    """None for a step that tells nothing."""
    request = f"request {step.requests[0]}" if step.requests else "a request"
    again = " (reported again)" if step.what == "reported-again" else ""
    match step.detail:
        case Submit(request=asked, handoff=handoff):
            sizes = f"(prompt length {len(asked.prompt)}, at most {asked.max_tokens} output tokens)"
            return f"{request} arrives {f'with lease {handoff.lease}' if handoff else sizes}"
        case PushRequest(load=load, targets=targets) if step.what != "arrived":
            blocks = [block for group in targets for block in group.values()]
            return (
                f"asks for {request} to be pushed{f' into {_blocks(blocks)}' if blocks else ''} (push {load})"
            )
        case Served(where, _, blocks):
            return f"{request} hits {_blocks(blocks)} of the {'pool' if where == 'pool' else 'offload tier'}"
        case Admitted(_, tokens) if tokens:
            return f"{request} runs with the KV of {tokens} tokens in place"
        case Preempted():
            return f"preempts {request}"
        case LoadEnded(load, ok=False):
            return f"gives up load {load} of {request}"
        case Freed(blocks):
            return f"frees {_blocks(blocks)}"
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
            return f"queues a forward pass (op {op}): {', '.join(parts[:4])}{', ...' * (len(parts) > 4)}"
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
        case Fault() as fault:
            return f"FAULT {fault}{f', on {request}' if step.requests else ''}"
        case PeerDied(peer):
            return f"hears that {peer} is dead"
        case WorkerLost():
            return "is dead"
    return None
