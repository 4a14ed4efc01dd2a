"""The `workload` section of a config, and the items that it expands into."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Annotated, Literal

from msgspec import Meta, Struct
from msgspec.structs import force_setattr

from cluster.protocol.tags import MAX_POSITIONS, Images, namespace_of

Count = Annotated[int, Meta(ge=1)]
Name = Annotated[str, Meta(pattern=r"[^\W_]")]
Token = Annotated[int, Meta(ge=0)]
Rate = Annotated[float, Meta(ge=1e-6, le=1e9)]
Scale = Annotated[float, Meta(ge=1e-6, le=1e6)]
Length = Annotated[int, Meta(ge=1, le=MAX_POSITIONS)]
# Not tuple[Length, Length]: in a union with a bounded int, that crashes msgspec 0.23.
LengthRange = Annotated[tuple[Length, ...], Meta(min_length=2, max_length=2)]
Prompt = Annotated[tuple[Token, ...], Meta(min_length=1)]
Label = Annotated[str, Meta(min_length=1, max_length=1024)]

MAX_REQUESTS = 10_000_000


class Section(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A part of the config file."""


class Synthetic(Section, frozen=True, kw_only=True):
    requests: Annotated[int, Meta(ge=1, le=MAX_REQUESTS)] = 100
    prompt_tokens: Length | LengthRange = 256
    output_tokens: Length | LengthRange = 64
    rate: Rate | None = None
    prefix_tokens: Annotated[int, Meta(ge=0, le=MAX_POSITIONS)] = 0  # shared, ahead of `prompt_tokens`
    prefixes: Annotated[int, Meta(ge=1, le=MAX_REQUESTS)] = 1  # how many different shared prefixes there are


class Shots(Section, frozen=True, kw_only=True):
    """Worked examples that go before every prompt."""

    file: str
    count: Count = 5


class Columns(Section, frozen=True, kw_only=True):
    """What a file calls each thing. A dot reaches into a nested object."""

    time: Name | None = None
    prompt: Name | Annotated[tuple[Name, ...], Meta(min_length=1)] | None = None  # several are joined
    prompt_tokens: Name | None = None
    output_tokens: Name | None = None
    hash_ids: Name | None = None

    @property
    def prompt_parts(self) -> tuple[str, ...]:
        return (self.prompt,) if isinstance(self.prompt, str) else self.prompt or ()

    @property
    def names(self) -> tuple[str, ...]:
        others = self.time, self.prompt_tokens, self.output_tokens, self.hash_ids
        return (*filter(None, others), *self.prompt_parts)


class Tenant(Struct, frozen=True):
    """Who sent a request. Two requests may share KV only if their salts and adapters are the same."""

    cache_salt: str | None = None
    adapter: str | None = None  # the name of a LoRA adapter
    priority: int = 0  # the lowest goes first

    @property
    def namespace(self) -> int:
        return namespace_of(self.cache_salt, self.adapter)


ANYONE = Tenant()


class Image(Section, frozen=True):
    """It takes the place of `length` tokens of a prompt, which are its placeholders."""

    id: Label
    offset: Token
    length: Length

    @property
    def end(self) -> int:
        return self.offset + self.length


class Piece(Section, frozen=True, omit_defaults=True):
    """A part of a prompt that is sent ahead of the rest. It is answered with one token, which is dropped."""

    end: Length  # in the prompt
    gap_ms: Annotated[float, Meta(ge=0, le=500)] = 0  # until the next; much longer would be taken for a hang
    finish: Literal["length", "stop"] = "length"  # how that answer ends


INPUT_KEYS = "temperature", "seed", "images", "pieces"
"""Those of a request that not every engine takes, besides its tenant's."""


class InlineRequest(Section, frozen=True, kw_only=True, omit_defaults=True):
    """A request spelled out in the config, as a repro does. It ignores end-of-sequence tokens."""

    prompt_token_ids: Prompt = ()
    prompts: Annotated[tuple[Prompt, ...], Meta(max_length=64)] = ()  # that follow it in the same call
    max_tokens: Count
    n: Annotated[int, Meta(ge=1, le=64)] = 1  # choices for each prompt
    at_ms: Annotated[float, Meta(ge=0, le=1e12)] = 0
    stop_token_ids: tuple[Token, ...] = ()
    experts_from: Annotated[int, Meta(ge=0)] = 0
    wants_experts: bool = True  # under `capture_experts`; a client of the server need not ask for them
    cache_salt: Label | None = None
    adapter: Label | None = None
    priority: Annotated[int, Meta(ge=-(1 << 31), lt=1 << 31)] = 0
    temperature: Annotated[float, Meta(ge=0)] = 0  # 0 leaves it to `workload.temperature`
    seed: Annotated[int, Meta(ge=0, le=(1 << 63) - 1)] | None = None  # unset: from the config's seed
    images: Annotated[tuple[Image, ...], Meta(max_length=64)] = ()
    pieces: Annotated[tuple[Piece, ...], Meta(max_length=1024)] = ()  # all but the last

    def __post_init__(self) -> None:
        if not self.prompt_token_ids:
            if not self.prompts:
                raise ValueError("needs `prompt_token_ids` or `prompts`")
            force_setattr(self, "prompt_token_ids", self.prompts[0])
            force_setattr(self, "prompts", self.prompts[1:])

    @property
    def all_prompts(self) -> tuple[tuple[int, ...], ...]:
        return self.prompt_token_ids, *self.prompts

    @property
    def tenant(self) -> Tenant:
        return Tenant(self.cache_salt, self.adapter, self.priority)

    def misfits(self) -> Iterator[tuple[Literal["images", "pieces"], int, str]]:
        """The key and index of each image or piece that its prompt cannot have, and why."""
        length = len(self.prompt_token_ids)
        for index, (start, image) in enumerate(
            zip([0, *[i.end for i in self.images]], self.images, strict=False)
        ):
            if self.prompts:
                yield "images", index, "a call with several prompts takes no images"
            elif image.offset < start:
                yield "images", index, f"must begin after the image before it, at {start} or later"
            elif image.end >= length:
                yield "images", index, f"must end before the last of the prompt's {length} tokens"
        for index, (start, end) in enumerate(pairwise([0, *[piece.end for piece in self.pieces]])):
            if self.prompts or self.n > 1:
                yield "pieces", index, "a prompt in pieces has one choice, and no other prompt beside it"
            elif not start < end < length:
                yield "pieces", index, f"must end after {start}, and before the prompt's end at {length}"
            elif any(image.offset < end < image.end for image in self.images):
                yield "pieces", index, "must not end inside an image"


class Workload(Section, frozen=True, kw_only=True):
    file: str | None = None
    synthetic: Synthetic | None = None
    requests: tuple[InlineRequest, ...] | None = None
    columns: Columns | None = None
    limit: Count | None = None
    start_s: Annotated[float, Meta(ge=0, le=1e10)] | Literal["busiest"] = 0  # from the file's earliest row
    duration_s: Annotated[float, Meta(gt=0, le=1e10)] | None = None
    warm_up_s: Annotated[float, Meta(ge=0, le=1e10)] | None = None  # its requests run, and are not measured
    time_unit: Literal["d", "s", "ms", "us", "ns"] | None = None  # unset: by the format, or the column's name
    hash_block_tokens: Count | None = None  # what one of `hash_ids` stands for; unset: by the format
    max_tokens: Count | None = None
    ignore_eos: bool = False
    concurrency: Count | None = None
    passes: Count = 1
    rate: Rate | None = None
    burstiness: Annotated[float, Meta(ge=0.01, le=1e6)] = 1  # gamma shape of the gaps; 1 is Poisson
    time_scale: Scale = 1
    length_scale: Scale = 1
    shots: Shots | None = None
    turns: Annotated[int, Meta(ge=1, le=1000)] | None = None
    think_s: Annotated[float, Meta(ge=0, le=86_400)] = 10  # between the turns of a conversation
    temperature: Annotated[float, Meta(ge=0)] = 0
    top_p: Annotated[float, Meta(gt=0, le=1)] = 1

    @property
    def has_window(self) -> bool:
        return bool(self.start_s or self.duration_s)


class Sampling(Struct, frozen=True):
    """A token depends only on the logits, the seed and its position, so any layout gives the same output."""

    temperature: float = 0.0
    top_p: float = 1.0
    seed: int = 0
    barred: tuple[int, ...] = ()  # stop tokens, which `min_tokens` keeps from positions below the next
    barred_until: int = 0
    top_logprobs: int = 0  # how many of the likeliest tokens to report at each position

    @property
    def drawn_with(self) -> int | None:
        """Its seed, unless it is greedy."""
        return self.seed if self.temperature else None


Likeliest = tuple[tuple[int, float], ...]
"""At one position: tokens with their log-probabilities, likeliest first."""

GREEDY = Sampling()


class Continues(Struct, frozen=True):
    """A prompt begins with that of the item at `index`. Its next `reply_tokens` stand for the reply."""

    index: int
    reply_tokens: int


class Choice(Struct, frozen=True):
    """One of the answers to a call that has several prompts, or `n` above 1."""

    prompts: tuple[tuple[int, ...], ...]
    n: int
    number: int  # as the API counts them: all those of the first prompt come first

    @property
    def count(self) -> int:
        """Of the whole call."""
        return len(self.prompts) * self.n


class WorkItem(Struct, frozen=True, kw_only=True):
    """One request as a client sends it."""

    prompt: Sequence[int]  # may be lazy: a long trace is not held as tokens
    max_tokens: int
    at_ns: int = 0  # planned arrival, from the start of its pass; unused in a closed loop
    stop_tokens: tuple[int, ...] = ()
    sampling: Sampling = GREEDY
    experts_from: int | None = None  # first position whose routed experts are returned; None for none
    tenant: Tenant = ANYONE
    images: Images = ()
    pieces: tuple[Piece, ...] = ()
    choice: Choice | None = None
    other_choices: tuple[int, ...] = ()  # of a call's first choice: the items that are sent with it
    continues: Continues | None = None
    waits_for: tuple[int, ...] = ()  # in place of `at_ns`: it is sent `delay_ns` after these items have ended
    delay_ns: int = 0
    warm_up: bool = False
    origin: str = ""  # for messages: "prompts.jsonl line 7"
