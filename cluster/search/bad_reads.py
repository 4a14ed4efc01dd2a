"""Names a `content` or `zeroing` violation by how the block came to hold what was read."""

from collections.abc import Sequence

from cluster.protocol.commands import Copy, Forward, Served, Zero
from cluster.protocol.ids import Memory
from cluster.protocol.layout import Layout
from cluster.protocol.results import Violation
from cluster.search.races import touches
from cluster.search.steps import FILLS, Step, choice_of, steps_of


def bad_read_id(violation: Violation, steps: Sequence[Step], layout: Layout) -> str:
    request, block = violation.request, violation.block
    here = [step for step in steps if step.worker.name == violation.worker]
    own = list(steps_of(here, request))
    admitted = next((step.place for step in own if step.what == "admitted"), 0)
    began = next((s.place for s in own if s.place < admitted and s.what in ("arrived", "forward")), 0)
    load = next((step for step in own if step.what in FILLS and step.place > began), None)
    reading = next((s.place for s in reversed(own) if s.what == "forward" and not s.end), len(steps))
    after = ""
    if load and not any(step.what == "forward" and admitted < step.place < reading for step in own):
        after = "-after-failed-load" if _failed(load, own) else "-after-load"
    if block is None:
        return f"content/block-missing{after}"
    earlier = (s for s in reversed(here) if s.place < reading and not (s.what == "forward" and s in own))
    writer = next((step for step in earlier if touches(step, block, layout)), None)
    if writer and request not in writer.requests and writer.place > admitted > 0:
        return "content/block-overwritten"
    if writer and writer is load and not _failed(load, own):
        if choice := choice_of(own) if load.what != "restore" else None:
            other_prompt = choice.number >= choice.n
            return f"content/handoff-of-another-{'prompt' if other_prompt else 'choice'}"
        if _source_given_up(load, steps):
            return "content/loaded-after-lease-ended"
        return f"{violation.check}/wrong-{load.what.removeprefix('awaited-')}"
    hits = [step.detail for step in own if step.place > began and isinstance(step.detail, Served)]
    if any(hit.where == "pool" and block in hit.blocks for hit in hits):
        return f"{violation.check}/wrong-hit"
    if violation.check == "zeroing":
        return f"zeroing/block-not-zeroed{after}"
    return f"content/slot-not-filled{after if after != '-after-load' else ''}"


def _failed(load: Step, own: Sequence[Step]) -> bool:
    ended = load.end.what if load.end else ""
    return ended.endswith("failed") or any(
        s.what in ("unconfirmed", "not-loaded") and s.place > load.place for s in own
    )


def _source_given_up(load: Step, steps: Sequence[Step]) -> bool:
    """Whether the peer let the lease go, or used its blocks again, before the load had ended."""
    copy = load.detail
    if not isinstance(copy, Copy) or copy.source.tier != "pool" or copy.source == copy.target:
        return False
    until = load.end.place if load.end else len(steps)
    for step in reversed(steps[:until]):
        if Memory(step.worker) != copy.source:
            continue
        if step.requests == load.requests and step.what in ("ended", "expired", "released"):
            return step.what != "ended"
        if not set(copy.source_blocks).isdisjoint(_fresh_blocks(step.detail)):
            return True
    return False


def _fresh_blocks(op: object) -> Sequence[int]:
    if isinstance(op, Zero):
        return () if op.drafting else op.blocks
    if isinstance(op, Forward):
        return [block for chunk in op.chunks if not chunk.start for table in chunk.tables for block in table]
    return op.target_blocks if isinstance(op, Copy) and op.target == Memory(op.transfer.issuer) else ()
