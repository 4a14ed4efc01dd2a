"""The `workload` section of a config, and the items that it expands into."""

from collections.abc import Sequence
from typing import Annotated

from msgspec import Meta, Struct

Count = Annotated[int, Meta(ge=1)]
Token = Annotated[int, Meta(ge=0)]


class Section(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A part of the config file."""


class Synthetic(Section, frozen=True, kw_only=True):
    requests: Count = 100
    prompt_tokens: Count = 256
    output_tokens: Count = 64
    rate: Annotated[float, Meta(gt=0)] | None = None


class InlineRequest(Section, frozen=True, kw_only=True, omit_defaults=True):
    """A request spelled out in the config, as a repro does. It ignores end-of-sequence tokens."""

    prompt_token_ids: Annotated[tuple[Token, ...], Meta(min_length=1)]
    max_tokens: Count
    at_ms: Annotated[float, Meta(ge=0)] = 0
    stop_token_ids: tuple[Token, ...] = ()
    experts_from: Annotated[int, Meta(ge=0)] = 0


class Workload(Section, frozen=True, kw_only=True):
    file: str | None = None
    synthetic: Synthetic | None = None
    requests: tuple[InlineRequest, ...] | None = None
    limit: Count | None = None
    max_tokens: Count | None = None
    ignore_eos: bool = False
    concurrency: Count | None = None
    passes: Count = 1
    temperature: Annotated[float, Meta(ge=0)] = 0
    top_p: Annotated[float, Meta(gt=0, le=1)] = 1


class Sampling(Struct, frozen=True):
    """A token depends only on the logits, the seed and its position, so any layout gives the same output."""

    temperature: float = 0.0
    top_p: float = 1.0
    seed: int = 0


GREEDY = Sampling()


class WorkItem(Struct, frozen=True, kw_only=True):
    """One request as a client sends it."""

    prompt: Sequence[int]  # may be lazy: a long trace is not held as tokens
    max_tokens: int
    at_ns: int = 0  # planned arrival, from the start of its pass; unused in a closed loop
    stop_tokens: tuple[int, ...] = ()
    sampling: Sampling = GREEDY
    experts_from: int | None = None  # first position whose routed experts are returned; None for none
    origin: str = ""  # for messages: "prompts.jsonl line 7"
