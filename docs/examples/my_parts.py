"""A connector, a policy and a bug of one's own. `docs/extending.md` explains them."""

from collections import deque

from cluster.plugin import (
    Connector,
    Copies,
    Copy,
    CopyDone,
    Event,
    Load,
    Memory,
    Node,
    Offer,
    Policy,
    Sequence,
)


class FirstPromptCache(Connector):
    """Keeps the blocks of the first prompt that finishes, and copies them to requests that share its start.

    It is for a model with one full group, and lets go when the worker runs out of requests.
    """

    def __init__(self, node: Node) -> None:
        super().__init__(node)
        self.tokens: list[int] = []
        self.blocks: tuple[int, ...] = ()
        self.salt: str | None = None  # only requests with the same one may share KV
        self.copies: Copies[tuple[Load, tuple[int, ...]]] = Copies(node)

    def offer(self, seq: Sequence, hit: int) -> Offer | None:
        count = len(self.tokens)
        useful = hit < count < len(seq.tokens) and count <= seq.hit_limit
        same = seq.tokens[:count] == self.tokens and seq.request.tenant.cache_salt == self.salt
        return Offer(count) if useful and same else None

    def admitted(self, seq: Sequence, load: Load | None) -> None:
        if load:
            source = tuple(self.blocks[page.entry] for page in load.pages)
            self.kv.pool.pin(source)
            here = Memory(self.out.me)
            copy = Copy(
                transfer=load.id,
                request=seq.request.id,
                source=here,
                target=here,
                source_blocks=source,
                target_blocks=tuple(page.block for page in load.pages),
            )
            self.copies.start(copy, (load, source))

    def on_event(self, event: Event) -> bool:
        if isinstance(event, CopyDone) and (claimed := self.copies.claim(event)):
            load, source = claimed
            self.kv.pool.release(source)
            self.node.loads.end(load, None if event.ok else "the copy failed", event.copied)
            return True
        return False

    def tick(self) -> None:
        self.copies.poll()

    def left(self, seq: Sequence) -> None:
        if not self.node.scheduler.live:
            self.kv.pool.release(self.blocks)
            self.tokens, self.blocks = [], ()
        elif seq.finish and not self.blocks and (count := self.blocks_to_keep(seq)):
            self.tokens, self.blocks = seq.tokens[: count * self.kv.block_size], seq.tables[0][:count]
            self.salt = seq.request.tenant.cache_salt
            self.kv.pool.pin(self.blocks)

    def blocks_to_keep(self, seq: Sequence) -> int:
        return min(seq.computed, len(seq.request.prompt)) // self.kv.block_size


class KeepsLastSampledToken(FirstPromptCache):
    """The bug: it counts the last sampled token, which was never run and so has no KV."""

    def blocks_to_keep(self, seq: Sequence) -> int:
        return len(seq.tokens) // self.kv.block_size if seq.finish == "length" else 0


class ShortestFirst(Policy):
    def next_to_admit(self, waiting: deque[Sequence]) -> Sequence:
        return min(waiting, key=lambda seq: len(seq.tokens))
