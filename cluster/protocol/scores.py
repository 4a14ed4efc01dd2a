"""What the plain reference model makes of one request's output, and how closely a run must agree with it."""

from typing import NamedTuple

from msgspec import Struct


class Tolerance(NamedTuple):
    """Batching changes the order of sums, so equal models differ by rounding."""

    logprob: float
    router_logit: float


TOLERANCES = {
    "float32": Tolerance(logprob=0.002, router_logit=0.0001),
    "float16": Tolerance(logprob=0.15, router_logit=0.03),
    "bfloat16": Tolerance(logprob=1.0, router_logit=0.3),
}


class TokenScore(Struct, frozen=True, gc=False):
    """The reference's view of one output token."""

    logprob: float  # of the token that was emitted
    best_token: int
    best_logprob: float
    slack: float = 0.0  # how far a log-probability moves if unrecorded near-ties of experts go the other way


class RowScore(Struct, frozen=True, gc=False):
    """The recorded expert of one token that lies furthest below the reference's top-k."""

    gap: float  # in router logits; infinite for an expert that does not exist or is named twice
    layer: int  # among the routed layers


class Scores(Struct, frozen=True):
    tokens: list[TokenScore]
    rows: list[RowScore]
