"""The `cost` section of a config, and what a step's cost depends on."""

from bisect import bisect_left
from collections.abc import Sequence
from typing import Annotated, Literal, NamedTuple

from msgspec import Meta, Struct

from cluster.protocol.gpus import GPUS, Gpu, GpuName
from cluster.protocol.ids import Role
from cluster.protocol.workload import Count, Section

Coefficient = Annotated[float, Meta(ge=0)]


class Point(Section, frozen=True, kw_only=True):
    tokens: Count
    ms: Coefficient


MessageName = Literal[
    "submit", "abort", "outputs", "peer_died", "heartbeat", "release", "released",
    "push_request", "push_query", "push_done", "push_ack",
]  # fmt: skip


class Delay(Section, frozen=True, kw_only=True, omit_defaults=True):
    """Extra latency for the messages that match every key that is set. Later ones queue behind them."""

    sender: str | None = None  # `driver`, a role, or a worker's name
    receiver: str | None = None
    message: MessageName | None = None
    request: Annotated[int, Meta(ge=0)] | None = None  # index in the workload
    ms: Annotated[float, Meta(ge=0, le=3_600_000)]


class Cost(Section, frozen=True, kw_only=True):
    profile: str | None = None  # loading a config replaces it by the values that it holds
    gpu: GpuName | Gpu | None = None  # in place of the three below: steps cost what the model's shape does
    prefill_ms: tuple[Coefficient, Coefficient, Coefficient] = (18, 0.1, 0)
    decode_ms: tuple[Coefficient, Coefficient, Coefficient] = (20, 0.0006, 0.04)
    curve: tuple[Point, ...] = ()  # added to a step, by its tokens of either kind
    kv_bytes_per_token: Annotated[int, Meta(ge=1, le=1 << 40)] | None = None  # unset: the model's own
    kv_cache_dtype: Literal["auto", "fp8"] = "auto"  # of a real model
    weight_dtype: Literal["auto", "bfloat16", "fp8", "fp4"] = "auto"  # auto: as the checkpoint has them
    expert_parallel: bool | tuple[Role, ...] = False  # on every worker, or on those of these roles
    data_parallel_attention: bool | tuple[Role, ...] = False
    step_scale: Annotated[float, Meta(ge=0.01, le=100)] = 1  # multiplies every step's time
    gpus_per_worker: Annotated[int, Meta(ge=1, le=1024)] = 1  # that the coefficients were measured on
    link_gbps: Annotated[float, Meta(gt=0)] = 200
    latency_ms: Coefficient = 0.1
    turn_ms: Annotated[float, Meta(ge=0, le=10)] = 0  # a worker's events wait this long, and come together
    delays: tuple[Delay, ...] = ()

    @property
    def data_sheet(self) -> Gpu | None:
        return GPUS[self.gpu] if isinstance(self.gpu, str) else self.gpu

    @property
    def steps_are_default(self) -> bool:
        default = Cost()
        return (self.prefill_ms, self.decode_ms, self.curve) == (default.prefill_ms, default.decode_ms, ())

    @property
    def slowest_ms(self) -> float:
        """No message takes longer to be acted on."""
        return self.latency_ms + self.turn_ms + sum(delay.ms for delay in self.delays)


class Parallelism(NamedTuple):
    """How a worker's ranks share a model. Whatever is not named here is tensor-parallel."""

    ranks: int
    expert_parallel: bool = False  # a rank holds whole experts
    data_parallel_attention: bool = False  # a rank holds all but the experts, and has requests of its own

    @property
    def name(self) -> str:
        """TP, TEP, DP or DEP."""
        return ("D" if self.data_parallel_attention else "T") + ("EP" if self.expert_parallel else "P")

    @property
    def replicas(self) -> int:
        return self.ranks if self.data_parallel_attention else 1

    @property
    def attention_ranks(self) -> int:
        return self.ranks // self.replicas


class Work(Struct, frozen=True, array_like=True, gc=False):
    """One step, as the sums that the coefficients multiply."""

    prompt_tokens: int = 0
    squares: int = 0  # each chunk's share of its prompt's square, so that chunks add up
    context: int = 0  # of the decoding requests
    batch: int = 0  # their tokens

    @property
    def tokens(self) -> int:
        return self.prompt_tokens + self.batch


def step_ms(cost: Cost, work: Work) -> float:
    """A step that mixes prompts and decoding pays one fixed part."""
    prefill, decode = cost.prefill_ms, cost.decode_ms
    return (
        max(prefill[0] if work.prompt_tokens else 0, decode[0] if work.batch else 0)
        + prefill[1] * work.prompt_tokens
        + prefill[2] * work.squares
        + decode[1] * work.context
        + decode[2] * work.batch
        + (_on_curve(cost.curve, work.tokens) if cost.curve else 0)
    )


def _on_curve(curve: Sequence[Point], tokens: int) -> float:
    """Straight between points. Flat before the first; past the last, each token costs that point's mean."""
    after = bisect_left(curve, tokens, key=lambda point: point.tokens)
    if after == 0:
        return curve[0].ms
    low = curve[after - 1]
    if after == len(curve):
        return low.ms * tokens / low.tokens
    high = curve[after]
    return low.ms + (high.ms - low.ms) * (tokens - low.tokens) / (high.tokens - low.tokens)
