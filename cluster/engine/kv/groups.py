"""One manager per group kind: the blocks that a request needs, whether they fit, and its longest hit."""

from collections.abc import Container, Sequence

from cluster.engine.kv.pool import Key
from cluster.protocol.config import Engine
from cluster.protocol.layout import Group, Layout
from cluster.protocol.workload import Piece


class Manager:
    """Keeps every token. The other kinds keep less."""

    keeps_all = True

    def __init__(self, number: int, group: Group, engine: Engine) -> None:
        self.number = number
        self.group = group
        self.engine = engine
        self.block_size = engine.block_size

    def most_blocks(self, tokens: int) -> int:
        """The most that a request with this many tokens of KV holds at once."""
        return self.needed(0, tokens).stop

    def needed(self, start: int, end: int) -> range:
        """The table entries that hold the KV to continue from `start`, and room up to `end`."""
        return range(-(-end // self.block_size))

    def longest_hit(self, cached: Container[Key], hashes: list[int], have: int, limit: int) -> int:
        """The most blocks, from `have` up to `limit`, after which this group can continue."""
        for index in range(have, limit):
            if (self.number, hashes[index]) not in cached:
                return index
        return limit


class WindowManager(Manager):
    """Keeps the last window of tokens, whether it is shared or private."""

    keeps_all = False

    def __init__(self, number: int, group: Group, engine: Engine) -> None:
        super().__init__(number, group, engine)
        self.window = group.window

    def most_blocks(self, tokens: int) -> int:
        """A window and one step's tokens, which need not start on a block boundary."""
        span = self.window - 1 + self.engine.max_batched_tokens
        return min(-(-tokens // self.block_size), -(-(span - 1) // self.block_size) + 1)

    def needed(self, start: int, end: int) -> range:
        return range(max(0, start - self.window + 1) // self.block_size, -(-end // self.block_size))

    def next_trim(self, position: int) -> int:
        """The first later position that needs one block fewer."""
        return (self.needed(position, position).start + 1) * self.block_size + self.window - 1

    def longest_hit(self, cached: Container[Key], hashes: list[int], have: int, limit: int) -> int:
        for index in reversed(range(have, limit)):
            if index < self.needed(limit * self.block_size, 0).start:
                break
            if (self.number, hashes[index]) not in cached:
                limit = index
        return limit


class RecurrentManager(WindowManager):
    """Keeps the running state in the block of the latest token, so a full block is a snapshot at its end.

    A token needs only the state after the one before it, which makes this a window of two.
    """

    def __init__(self, number: int, group: Group, engine: Engine) -> None:
        super().__init__(number, group, engine)
        self.window = 2


class RingManager(Manager):
    """Keeps fixed blocks from table index 0: its look-back, plus the drafts of every step in flight."""

    keeps_all = False

    def needed(self, start: int, end: int) -> range:
        slots = self.group.window + self.engine.draft_tokens * self.engine.steps_in_flight
        return range(-(-slots // self.block_size))


MANAGERS = {
    "full": Manager,
    "window": WindowManager,
    "private_window": WindowManager,
    "ring": RingManager,
    "recurrent": RecurrentManager,
}


def blocks_needed(layout: Layout, engine: Engine, prompt_tokens: int, max_tokens: int) -> int:
    """The pool size at which a request is sure to finish, once it runs alone."""
    tokens = prompt_tokens + max_tokens - 1  # the last sampled token has no KV
    return sum(MANAGERS[g.kind](n, g, engine).most_blocks(tokens) for n, g in enumerate(layout.groups))


def why_it_cannot_fit(
    layout: Layout, engine: Engine, prompt_tokens: int, max_tokens: int, pieces: Sequence[Piece] = ()
) -> str | None:
    """None for a request that fits both the model's context and the pool. A server sees one piece of a prompt
    at a time, so the last may take its session past the context."""
    earlier = pieces[-1].end if pieces else 0
    if max(earlier + 2, prompt_tokens - earlier + max_tokens) > layout.max_context:
        return (
            f"{prompt_tokens} prompt and {max_tokens} output tokens exceed the model's context of "
            f"{layout.max_context}; shorten the prompt or lower max_tokens"
        )
    needed = blocks_needed(layout, engine, prompt_tokens, max_tokens)
    if needed > engine.blocks:
        return (
            f"{prompt_tokens} prompt and {max_tokens} output tokens need {needed} blocks, but the pool has "
            f"{engine.blocks}; raise engine.blocks or shorten the request"
        )
    return None
