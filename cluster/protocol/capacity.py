"""How many blocks a request needs, so that the engine and the input checks agree on what can never fit."""

from cluster.protocol.config import Engine
from cluster.protocol.layout import Group, Layout


def ring_blocks(group: Group, engine: Engine) -> int:
    """A ring holds its look-back, plus the drafts of every step in flight."""
    return -(-(group.window + engine.draft_tokens * engine.steps_in_flight) // engine.block_size)


def blocks_needed(layout: Layout, engine: Engine, prompt_tokens: int, max_tokens: int) -> int:
    """The pool size at which a request is sure to finish, once it runs alone."""
    tokens = prompt_tokens + max_tokens - 1  # the last sampled token has no KV
    whole = -(-tokens // engine.block_size)
    needed = 0
    for group in layout.groups:
        if group.kind == "ring":
            needed += ring_blocks(group, engine)
        elif group.kind == "full":
            needed += whole
        else:  # a window and one step's tokens, which need not start on a block boundary
            span = group.window - 1 + engine.max_batched_tokens
            needed += min(whole, -(-(span - 1) // engine.block_size) + 1)
    return needed


def why_it_cannot_fit(layout: Layout, engine: Engine, prompt_tokens: int, max_tokens: int) -> str | None:
    """None for a request that fits both the model's context and the pool."""
    if prompt_tokens + max_tokens > layout.max_context:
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
