"""`publish` and `reuse`, judged from outside the engine: by what enters its caches, its steps and its copies.

Only a complete block may be cached or stored, and nothing from before a reset may be used after it.
A block that the offload tier holds is loaded, not computed again.
"""

from dataclasses import dataclass, field

from cluster.check.accesses import block_name
from cluster.check.publish import TokenCount
from cluster.protocol.commands import Cached, Chunk, Command, Copy, Forward, Send, Zero
from cluster.protocol.events import ComputeDone, CopyDone, Event, Received
from cluster.protocol.ids import Address, Memory, TransferId
from cluster.protocol.layout import Layout
from cluster.protocol.messages import Evict, PushDone, PushRequest, Reset, Submit
from cluster.protocol.recent import Recent
from cluster.protocol.results import Violation

Prefix = tuple[int, int]  # a group, and the hash of a prompt up to a block's end


@dataclass(slots=True)
class Filler:
    """What fills blocks: one stay of a request in the batch, or one copy."""

    request: int
    count: TokenCount
    prompt: tuple[int, ...] = ()
    hashes: list[int] = field(default_factory=list)  # of the prompt's blocks, as far as they were needed
    placed: int = 0  # table entries that have a `Fill`
    namespace: int = 0


Fill = tuple[Filler, int, int]
"""A block's filler, the count at which the block is complete, and its group. A step counts tokens and a
copy counts pages."""

_NO_GROUP = -1  # a copy does not say


class CacheCheck:
    """Blocks are named as in `accesses`: ~slot is a slot of the offload tier."""

    def __init__(self, layout: Layout, me: Address, expects_reuse: bool) -> None:
        self._layout, self._size, self._expects_reuse = layout, layout.block_size, expects_reuse
        self._pool, self._tier = Memory(me), Memory(me, "host")
        self._groups = [number for number, group in enumerate(layout.groups) if group.cacheable]
        self._fills: dict[int, Fill] = {}
        self._runs: dict[int, Filler] = {}
        self._steps: dict[int, list[tuple[Filler, Chunk]]] = {}
        self._copies: dict[TransferId, Filler] = {}  # that count pages
        self._pushes: dict[TransferId, tuple[TokenCount, int]] = {}  # with the tokens that they bring
        self._resets = 0
        self._loads: Recent[int, int | None] = Recent()  # by request: the resets before a load not yet used
        self._tails: Recent[int, set[int]] = Recent()  # by request: the part-filled blocks of its hand-off
        self._in_tier: dict[Prefix, int] = {}
        self._prefixes: dict[int, Prefix] = {}  # the other way

    def event(self, event: Event) -> None:
        match event:
            case ComputeDone(op, results):
                for (filler, chunk), sampled in zip(self._steps.pop(op, ()), results, strict=True):
                    filler.count.advance(chunk, sampled)
            case CopyDone(transfer, _, copied) if transfer in self._copies:
                self._copies.pop(transfer).count.computed = copied
            case Received(message=PushDone(load=load, ok=ok)) if load in self._pushes:
                count, tokens = self._pushes.pop(load)
                count.computed = tokens if ok else 0
            case Received(message=Submit(handoff=handoff)) if handoff:
                tail, rest = divmod(handoff.tokens, self._size)
                self._tails.put(handoff.request, {handoff.tables[n][tail] for n in self._groups if rest})
            case Received(message=Reset() | Evict() as message):
                self._resets += isinstance(message, Reset)
                self._in_tier.clear()
                self._prefixes.clear()

    def command(self, command: Command) -> Violation | None:
        match command:
            case Forward():
                return self._step(command)
            case Cached(block):
                return self._incomplete(block, "cached")
            case Zero(blocks=blocks):
                for block in blocks:
                    self._fills.pop(block, None)
            case Copy() if command.target == self._tier:
                return self._store(command)
            case Copy() if command.target == self._pool:
                return self._load(command)
            case Send(message=PushRequest() as push):
                self._push(push)
        return None

    def _step(self, step: Forward) -> Violation | None:
        found, size, batch = None, self._size, []
        for run in step.ended:
            self._runs.pop(run, None)
        for chunk in step.chunks:
            if chunk.run not in self._runs:
                problem = self._begin(chunk)
                found = found or problem
            filler = self._runs[chunk.run]
            filler.count.in_flight += len(chunk.tokens)
            while filler.placed * size < chunk.start + len(chunk.tokens):
                filler.placed += 1
                for group in self._groups:
                    self._fills[chunk.tables[group][filler.placed - 1]] = filler, filler.placed * size, group
            batch.append((filler, chunk))
        self._steps[step.op] = batch
        return found

    def _begin(self, chunk: Chunk) -> Violation | None:
        """A request's first chunk in a stay, which shows what it hit.

        A reset during its load does not make that hit stale. And once it has had a load, which may have
        failed, it need not ask the tier for another.
        """
        request = chunk.request
        has_loaded = request.id in self._loads
        resets = self._loads.get(request.id)
        if resets is not None:
            self._loads[request.id] = None
        count = TokenCount(self._oldest(chunk), chunk.start)
        self._runs[chunk.run] = Filler(
            request.id,
            count,
            request.prompt,
            placed=chunk.start // self._size,
            namespace=request.tenant.namespace,
        )
        stale = self._stale_hit(chunk, self._resets if resets is None else resets)
        return stale or (self._missed_hit(chunk) if self._in_tier and not has_loaded else None)

    def _oldest(self, chunk: Chunk) -> int:
        """What it computes is as old as the KV that it starts from, which need not be its last load's."""
        tables = [chunk.tables[group][: chunk.start // self._size] for group in self._groups if self._resets]
        fills = [
            self._fills[block] for table in tables for block in table if block in self._fills and block >= 0
        ]
        return min([self._resets, *[filler.count.resets for filler, _, _ in fills]])

    def _store(self, copy: Copy) -> Violation | None:
        filler, found = self._copy_filler(copy), None
        for pages, (source, target) in enumerate(zip(copy.source_blocks, copy.target_blocks, strict=True), 1):
            found = found or self._incomplete(source, "stored")
            self._note_stored(source, ~target, filler, pages)
        return found

    def _load(self, copy: Copy) -> Violation | None:
        filler, found = self._copy_filler(copy), None
        self._loads.put(copy.request, self._resets)
        tails = self._tails.get(copy.request, ()) if copy.source.owner != self._pool.owner else ()
        for pages, (source, target) in enumerate(zip(copy.source_blocks, copy.target_blocks, strict=True), 1):
            if source in tails:  # no copy makes it complete
                self._fills.pop(target, None)
                continue
            if copy.source == self._tier:
                found = found or self._stale(~source, copy.request, self._resets)
            self._fills[target] = filler, pages, _NO_GROUP
        return found

    def _copy_filler(self, copy: Copy) -> Filler:
        filler = Filler(copy.request, TokenCount(self._resets, 0))
        if copy.op is None:
            self._copies[copy.transfer] = filler
        else:  # on the compute lane, it is ahead of whatever may come to read it
            filler.count.computed = len(copy.target_blocks)
        return filler

    def _push(self, push: PushRequest) -> None:
        request = push.request
        self._loads.put(request.id, self._resets)
        filler = Filler(request.id, TokenCount(self._resets, 0))
        self._pushes[push.load] = filler.count, len(request.prompt) + len(request.output)
        for group, targets in enumerate(push.targets):
            for entry, block in targets.items():
                self._fills[block] = filler, (entry + 1) * self._size, group

    def _note_stored(self, block: int, slot: int, copy: Filler, pages: int) -> None:
        if (old := self._prefixes.pop(slot, None)) and self._in_tier.get(old) == slot:
            del self._in_tier[old]
        self._fills[slot] = copy, pages, _NO_GROUP
        if block in self._fills:
            filler, end, group = self._fills[block]
            copy.count.resets = min(copy.count.resets, filler.count.resets)
            if self._expects_reuse and end <= len(filler.prompt) and filler.count.resets == self._resets:
                prefix = self._prefixes[slot] = group, self._hash(filler, end // self._size - 1)
                self._in_tier[prefix] = slot

    def _hash(self, filler: Filler, entry: int) -> int:
        hashes, size = filler.hashes, self._size
        for start in range(len(hashes) * size, entry * size + 1, size):
            hashes.append(
                hash((hashes[-1] if hashes else filler.namespace, filler.prompt[start : start + size]))
            )
        return hashes[entry]

    def _is_complete(self, block: int, scheduled_will_do: bool = False) -> bool:
        if block not in self._fills:
            return False
        filler, end, _ = self._fills[block]
        return end <= filler.count.computed + filler.count.in_flight * scheduled_will_do

    def _incomplete(self, block: int, verb: str, request: int | None = None) -> Violation | None:
        """A store reads off the compute lane, so for it scheduled is not enough."""
        if self._is_complete(block, scheduled_will_do=verb == "cached"):
            return None
        filler, end, group = self._fills.get(block, (None, 0, _NO_GROUP))
        kind = None if group == _NO_GROUP else self._layout.groups[group].kind
        problem, rule = f"{block_name(block)} is {verb}, but no step or copy has filled it", "unfilled"
        computed = None
        if filler and filler.prompt:  # steps are filling it
            computed, rule = filler.count.computed, "too-soon"
            problem = (
                f"the {kind} block of request {filler.request} that ends at token {end} is {verb}, "
                f"but only {computed} tokens are computed"
            )
        return Violation(
            "publish",
            problem,
            filler.request if filler else request,
            group=kind,
            block=block if block >= 0 else None,
            position=computed,
            rule="stored-too-soon" if verb == "stored" else f"{verb}-{rule}",  # how far ahead is chance
        )

    def _stale_hit(self, chunk: Chunk, resets: int) -> Violation | None:
        for group in self._groups if resets else ():
            for block in chunk.tables[group][: chunk.start // self._size]:
                if block >= 0 and (found := self._stale(block, chunk.request.id, resets)):
                    return found
        return None

    def _stale(self, block: int, request: int, resets: int) -> Violation | None:
        if block not in self._fills or self._fills[block][0].count.resets >= resets:
            return None
        message = f"request {request} is served {block_name(block)}, from before a reset"
        return Violation(
            "publish", message, request, block=block if block >= 0 else None, rule="hit-after-reset"
        )

    def _missed_hit(self, chunk: Chunk) -> Violation | None:
        """Only where any rule for windows would agree: the tier has every group's every block up to here."""
        filler, entry = self._runs[chunk.run], chunk.start // self._size
        if (entry + 1) * self._size >= len(filler.prompt):
            return None
        for earlier in range(entry, -1, -1):
            for group in self._groups:
                slot = self._in_tier.get((group, self._hash(filler, earlier)))
                if slot is None or not self._is_complete(slot):
                    return None
        message = (
            f"request {filler.request} is computed from token {chunk.start}, "
            "though its next block was stored in the offload tier and is still there"
        )
        return Violation("reuse", message, filler.request, position=chunk.start, rule="tier-not-hit")
