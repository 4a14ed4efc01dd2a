"""What every simulated model samples, and the experts that it routes to."""

from array import array
from collections.abc import Sequence

from cluster.protocol.layout import Layout

ALPHABET = 8


def next_token(previous: int, length: int, seed: int | None = None) -> int:
    """Mostly a fixed successor of the last token, so that n-gram drafts both hold and fail. With the seed of
    a request that samples, half of the tokens are drawn instead."""
    if seed is not None and (drawn := hash((previous, length, seed)) >> 8) % 2:
        return (drawn >> 4) % ALPHABET
    noise = hash((previous, length)) >> 8
    return (previous * 5 + 3 if noise % 4 else noise >> 4) % ALPHABET


def with_output(prompt: Sequence[int], count: int) -> list[int]:
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(next_token(tokens[-1], len(tokens)))
    return tokens


def expert_rows(stamps: Sequence[int], layout: Layout) -> bytes:
    """A row for each stamp, so that it depends on the whole prefix."""
    layers, top_k = layout.expert_shape or (0, 0)
    shifts = [3 * place % 32 for place in range(layers * top_k)]
    return array(
        "h", [(stamp >> shift) % layout.num_experts for stamp in stamps for shift in shifts]
    ).tobytes()


def logprob_of(token: int) -> float:
    """Never zero, so that one that is lost on its way to the client shows."""
    return -(token + 1) / ALPHABET
