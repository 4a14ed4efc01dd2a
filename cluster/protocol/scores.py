"""What the plain reference model makes of one request's output."""

from msgspec import Struct


class Scores(Struct, frozen=True):
    """The first three have an entry for each output token, the last two for each row of routed experts."""

    logprobs: list[float]  # of the token that was emitted
    best_tokens: list[int]
    best_logprobs: list[float]
    expert_gaps: list[float]  # how far the worst recorded expert's router logit lies below the top-k
    expert_layers: list[int]  # the routed layer in which it does
