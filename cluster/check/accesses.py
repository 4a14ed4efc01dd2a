"""Which blocks each memory operation touches, worked out from the command alone."""

from collections.abc import Iterator

from msgspec import Struct

from cluster.check.reads import READS
from cluster.protocol.commands import Copy, Forward, Zero
from cluster.protocol.ids import Address, Memory
from cluster.protocol.layout import NO_BLOCK, Layout
from cluster.protocol.messages import PushRequest

Operation = Zero | Forward | Copy | PushRequest


class Access(Struct, frozen=True, gc=False):
    """`block` is ~slot for a slot of the offload tier."""

    block: int
    writes: bool
    request: int
    group: int | None = None


def block_name(block: int) -> str:
    return f"block {block}" if block >= 0 else f"offload slot {~block}"


def accesses(op: Operation, layout: Layout, me: Address) -> Iterator[Access]:
    """Its accesses to this worker's memory."""
    if isinstance(op, Forward):
        yield from _step_accesses(op, layout)
    elif isinstance(op, Zero):
        for block, (request, group) in zip(op.blocks, op.owners, strict=True):
            yield Access(block, True, request, group)
    elif isinstance(op, Copy):
        for memory, blocks, writes in (
            (op.source, op.source_blocks, False),
            (op.target, op.target_blocks, True),
        ):
            if memory.owner == me:
                for block in blocks:
                    yield Access(block if memory.tier == "pool" else ~block, writes, op.request)
    else:
        for group, targets in enumerate(op.targets):
            for block in targets.values():
                yield Access(block, True, op.request.id, group)


def _step_accesses(step: Forward, layout: Layout) -> list[Access]:
    found = []
    for chunk in step.chunks:
        request = chunk.request.id
        for number, group in enumerate(layout.groups):
            read, written = READS[group.kind].touched(group, chunk.tables[number], chunk, layout.block_size)
            for block in read:
                if block != NO_BLOCK:
                    found.append(Access(block, False, request, number))
            for block in written:
                if block != NO_BLOCK:
                    found.append(Access(block, True, request, number))
    return found


def describe(op: Operation, me: Address) -> str:
    """The operation in words, which "request 3" completes."""
    if isinstance(op, Forward):
        return f"the forward pass (op {op.op}) of"
    if isinstance(op, Zero):
        return f"the drafter's pass (op {op.op}) of" if op.drafting else f"zeroing (op {op.op}) for"
    if isinstance(op, PushRequest):
        return f"push {op.load} for"
    if op.target == Memory(me):
        return f"load {op.transfer} from {op.source} for"
    return f"copy {op.transfer} to {op.target} for"
