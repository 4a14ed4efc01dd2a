"""`race`: no two unordered operations, one a write, touch a block, even if the lucky order happened.

Two operations are ordered if both are on the compute lane, or if the worker had seen the first one's
completion when it issued the second. A peer's read under a lease counts once the lease is confirmed; one
that is never confirmed shows only through `content`.
"""

from msgspec.structs import replace

from cluster.check.accesses import Access, Operation, accesses, block_name, describe
from cluster.check.writes import WriteHistory
from cluster.protocol.commands import (
    ALL_LAYERS,
    Command,
    Copy,
    Forward,
    PeerWrite,
    PeerWriteEnded,
    Send,
    Zero,
)
from cluster.protocol.events import ComputeDone, CopyDone, Event, Received
from cluster.protocol.ids import Address, TransferId
from cluster.protocol.layout import NO_BLOCK, Layout
from cluster.protocol.messages import Handoff, Outputs, PeerDied, PushDone, PushRequest, Release, Released
from cluster.protocol.recent import Recent
from cluster.protocol.results import Violation


class RaceCheck:
    def __init__(self, layout: Layout, me: Address, copies_by_rank: bool = False) -> None:
        """With `copies_by_rank`, a request's copies are its ranks' parts, which share blocks but no bytes."""
        self._copies_by_rank = copies_by_rank
        self._layout, self._me = layout, me
        self._compute: dict[int, Operation] = {}
        self._transfers: dict[TransferId, tuple[Operation, list[Access]]] = {}
        self._in_transfer: dict[int, dict[TransferId, Access]] = {}  # by block
        self._writers: dict[TransferId, Address] = {}  # of pushes
        self._touched: dict[int, dict[int, list[Access]]] = {}  # by compute operation, then by block
        self._issued = 0
        self._places: dict[int, int] = {}  # of compute operations, in the order of issue
        self._computed = 0  # the place of the last one seen to end
        self._writes = WriteHistory(layout)
        self._leases: Recent[TransferId, tuple[int, Handoff]] = Recent()
        self._readers: dict[TransferId, TransferId] = {}  # load -> the lease that it asks to confirm

    def history(self, block: int) -> tuple[str, ...]:
        """The operations that last wrote a block."""
        return tuple(map(str, self._writes.of(block)))

    def owner(self, block: int) -> int | None:
        """The request for which a block was last written."""
        return writes[-1].request if (writes := self._writes.of(block)) else None

    def event(self, event: Event) -> None:
        match event:
            case ComputeDone(op):
                ended, self._computed = self._compute.pop(op), self._places.pop(op)
                self._touched.pop(op, None)
                if isinstance(ended, Forward):
                    self._settle_starts(ended, event)
            case CopyDone(transfer) | Received(message=PushDone(load=transfer)):
                self._end(transfer)
            case Received(message=PeerDied(peer)):
                for load in [load for load, writer in self._writers.items() if writer == peer]:
                    self._end(load)
            case Received(message=Release(lease, asking)) if asking:
                self._readers[asking] = lease

    def command(self, command: Command) -> Violation | None:
        match command:
            case Zero(op) | Forward(op) | Copy(op=int(op)):
                self._compute[op], self._places[op] = command, self._issued + 1
                return self._begin(command, None)
            case Copy(transfer=transfer):
                return self._begin(command, transfer)
            case PeerWrite(copy):
                return self._begin(copy, copy.transfer)
            case PeerWriteEnded(transfer):
                self._end(transfer)
            case Send(message=Outputs(outputs)):
                for output in outputs:
                    if output.handoff:
                        self._leases.put(output.handoff.lease, (self._computed, output.handoff))
            case Send(writer, PushRequest() as push):
                self._writers[push.load] = writer
                return self._begin(push, push.load)
            case Send(message=Released(load, held)) if load in self._readers:
                lease = self._readers.pop(load)
                return self._confirmed(load, *self._leases[lease]) if held and lease in self._leases else None
        return None

    def _settle_starts(self, ended: Forward, done: ComputeDone) -> None:
        """Its drafts' fate fixes where the step planned after it really starts."""
        results = zip(ended.chunks, done.results, strict=True)
        rejected = {chunk.run: chunk.rejected(len(got.tokens)) for chunk, got in results if chunk.drafts}
        for op, step in self._compute.items() if rejected else ():
            if isinstance(step, Forward):
                chunks = [
                    replace(chunk, start=chunk.start - rejected[chunk.run], unsure=0)
                    if chunk.run in rejected and chunk.unsure
                    else chunk
                    for chunk in step.chunks
                ]
                self._compute[op] = replace(step, chunks=tuple(chunks))
                self._touched.pop(op, None)

    def _begin(self, op: Operation, transfer: TransferId | None) -> Violation | None:
        self._issued += 1
        if isinstance(op, Forward):
            self._writes.add_step(op, self._issued, describe(op, self._me))
            if not self._nears_a_transfer(op):
                return None
        mine = list(accesses(op, self._layout, self._me))
        if not isinstance(op, Forward):
            self._writes.add(mine, self._issued, describe(op, self._me))
        found = None
        if self._in_transfer:
            for access in mine:
                for other, theirs in self._in_transfer.get(access.block, {}).items():
                    found = found or self._conflict(op, access, self._transfers[other][0], theirs)
        if transfer:
            by_block = {access.block: access for access in mine}
            for number, earlier in self._compute.items():
                touched = self._touched_by(number)
                for block, access in by_block.items():
                    for theirs in touched.get(block, ()):
                        found = found or self._conflict(op, access, earlier, theirs)
            self._transfers[transfer] = op, list(by_block.values())
            for block, access in by_block.items():
                self._in_transfer.setdefault(block, {})[transfer] = access
        return found

    def _nears_a_transfer(self, step: Forward) -> bool:
        """A step's accesses are many, and matter only if one of its blocks is in a transfer."""
        blocks = self._in_transfer.keys()
        return bool(blocks) and not all(
            blocks.isdisjoint(table) for chunk in step.chunks for table in chunk.tables
        )

    def _touched_by(self, op: int) -> dict[int, list[Access]]:
        """Worked out once, since many transfers can begin during one step."""
        if op not in self._touched:
            touched = self._touched.setdefault(op, {})
            for access in accesses(self._compute[op], self._layout, self._me):
                touched.setdefault(access.block, []).append(access)
        return self._touched[op]

    def _end(self, transfer: TransferId) -> None:
        self._writers.pop(transfer, None)
        if transfer in self._transfers:
            for access in self._transfers.pop(transfer)[1]:
                del self._in_transfer[access.block][transfer]
                if not self._in_transfer[access.block]:
                    del self._in_transfer[access.block]

    def _conflict(self, op: Operation, mine: Access, earlier: Operation, theirs: Access) -> Violation | None:
        if not (mine.writes or theirs.writes) or not _layers(op) & _layers(earlier):
            return None
        if mine.block >= 0 and len({self._rank(op), self._rank(earlier)} - {None}) > 1:
            return None
        if mine.writes and theirs.writes and _write_other_bytes(op, earlier):
            return None
        parts = self._copies_by_rank and isinstance(op, Copy) and isinstance(earlier, Copy)
        if parts and mine.request == theirs.request:
            return None
        group = mine.group if mine.group is not None else theirs.group
        kind = None if group is None else self._layout.groups[group].kind
        in_part = self._layout.partial_hits and kind == "full" and mine.request == theirs.request
        if in_part and (self._appends(op, mine, earlier) or self._appends(earlier, theirs, op)):
            return None
        message = (
            f"{f'{kind} ' if kind else ''}{block_name(mine.block)} is {'written' if mine.writes else 'read'} "
            f"by {describe(op, self._me)} request {mine.request} "
            f"while {describe(earlier, self._me)} request {theirs.request} "
            f"may still be {'writing' if theirs.writes else 'reading'} it; nothing orders the two"
        )
        block = mine.block if mine.block >= 0 else None
        history, rule = self.history(mine.block), "in-offload-slot" if block is None else ""
        found = Violation("race", message, mine.request, group=kind, block=block, history=history, rule=rule)
        if mine.request == theirs.request:
            return found
        if theirs.writes and _could_pass_on(earlier, op, mine):
            return replace(found, kv_of=theirs.request)
        if mine.writes and _could_pass_on(op, earlier, theirs):
            return replace(found, kv_of=mine.request)
        return found

    def _appends(self, step: Operation, access: Access, store: Operation) -> bool:
        """A store may be for a block's first slots only, while a step goes on inside that block."""
        if not (isinstance(step, Forward) and isinstance(store, Copy) and store.target.tier == "host"):
            return False
        size = self._layout.block_size
        return any(
            chunk.start % size and chunk.tables[access.group or 0][chunk.start // size] == access.block
            for chunk in step.chunks
            if chunk.request.id == access.request
        )

    def _rank(self, op: Operation) -> int | None:
        """The only one whose part of a block it touches, if there is one."""
        return op.rank_on(self._me) if isinstance(op, Copy) else op.rank if isinstance(op, Zero) else None

    def _confirmed(self, load: TransferId, ended: int, handoff: Handoff) -> Violation | None:
        """The peer may have read at any moment since the grant, and will now use what it read. Only writes
        up to the place that had `ended` by the grant are ordered before that read."""
        for group, table in zip(self._layout.groups, handoff.tables, strict=True):
            for block in table:
                if block != NO_BLOCK and (writes := self._writes.of(block)) and writes[-1].place > ended:
                    message = (
                        f"lease {handoff.lease} is confirmed to load {load} of request {handoff.request}, "
                        f"though its {group.kind} block {block} was written by {writes[-1]}"
                    )
                    history = self.history(block)
                    return Violation(
                        "race",
                        message,
                        handoff.request,
                        None,
                        group.kind,
                        block,
                        None,
                        history,
                        rule="lease-confirmed-after-reuse",
                        kv_of=None if writes[-1].request == handoff.request else writes[-1].request,
                    )
        return None


def _could_pass_on(write: Operation, other: Operation, access: Access) -> bool:
    """Whether one request's write could end up as another's KV. A forward pass that only reads is left out:
    the block is then mostly a prefix that both share, or that pass's request has ended."""
    return not isinstance(write, Zero) and (access.writes or not isinstance(other, Forward))


def _layers(op: Operation) -> int:
    return ALL_LAYERS if isinstance(op, PushRequest) else op.layers


def _write_other_bytes(op: Operation, other: Operation) -> bool:
    """Such as the two states in a Mamba layer's page, each in a copy of its own."""
    if not (isinstance(op, Copy) and isinstance(other, Copy) and op.spans and other.spans):
        return False
    return op.request == other.request and not any(
        start < end and first < stop for start, stop in op.spans for first, end in other.spans
    )
