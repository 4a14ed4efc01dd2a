"""The faults that a config can ask for."""

from typing import Annotated, Literal, get_args

from msgspec import Meta

from cluster.protocol.workload import Section

FaultKind = Literal[
    "abort", "error", "transfer_fail", "duplicate", "delay", "drop", "stall", "retry", "reject",
    "kill", "pause", "clock_skew", "evict", "reset", "corrupt",
    "library_error", "library_refusal", "library_delay", "socket_delay", "disconnect",
]  # fmt: skip
When = Literal["queued", "prefill", "handoff", "loading", "loaded", "decode", "preempted", "recomputing"]
Target = Literal[
    "completion", "release", "heartbeat", "compute", "transfer",
    "any", "handshake", "poll", "notify", "receive", "lookup", "store", "load", "stream", "connection",
]  # fmt: skip

KINDS: tuple[FaultKind, ...] = get_args(FaultKind)
WHENS: tuple[When, ...] = get_args(When)
STAGES = WHENS[:-2]
"""The points of an untroubled request, in order."""

COUNTED: tuple[When, ...] = ("prefill", "decode", "preempted", "recomputing")
"""The points that a request can pass again and again."""

_MESSAGES: tuple[Target, ...] = ("completion", "release", "heartbeat")
HAND_OFF_CALLS: tuple[Target, ...] = ("handshake", "transfer", "poll", "notify", "receive", "connection")
STORE_CALLS: tuple[Target, ...] = ("lookup", "store", "load", "stream")
FATAL_CALLS: tuple[Target, ...] = ("stream", "connection")
"""Right code need not get over a fault on these, so a hunt draws one only for code that means to."""

NAMED_CALLS: tuple[Target, ...] = ("receive", *FATAL_CALLS)
"""`any` passes these over. The first is made at every step."""

_CALLS: tuple[Target, ...] = ("any", *HAND_OFF_CALLS, *STORE_CALLS)
TARGETS: dict[FaultKind, tuple[Target, ...]] = {
    "duplicate": _MESSAGES,
    "delay": _MESSAGES,
    "drop": _MESSAGES,
    "stall": ("compute", "transfer"),
    "library_error": tuple(each for each in _CALLS if each != "connection"),
    "library_refusal": tuple(each for each in _CALLS if each not in ("receive", "stream")),
    "library_delay": tuple(each for each in _CALLS if each != "connection"),
}
"""The targets that a kind takes. The first is its default."""

ARMED_KINDS: tuple[FaultKind, ...] = ("transfer_fail", "duplicate", "delay", "drop", "corrupt")
"""These are armed at their point, and fire on the request's next operation that they fit."""

CALL_KINDS: tuple[FaultKind, ...] = (
    "library_error", "library_refusal", "library_delay", "socket_delay", "disconnect",
)  # fmt: skip
"""These are armed on a worker at their point, and fire on its engine's next call that they fit."""

LASTING_KINDS: tuple[FaultKind, ...] = ("transfer_fail", *CALL_KINDS)
"""Kinds that can go on striking, and so take `for_ms`."""

WORKER_KINDS: tuple[FaultKind, ...] = ("stall", "kill", "pause", "clock_skew", "evict", "reset", *CALL_KINDS)
"""Kinds that strike a whole worker, and so take `worker`."""

RANK_KINDS: tuple[FaultKind, ...] = ("transfer_fail", "stall", "kill", "clock_skew", "corrupt")
"""Kinds that can strike one rank alone, and so take `rank`."""


def points(kind: FaultKind) -> tuple[When, ...]:
    """Where a kind applies."""
    if kind == "retry":  # before the hand-off there is none to send again
        return WHENS[WHENS.index("handoff") :]
    if kind == "reject":  # a worker refuses a request as it arrives
        return ("queued", "handoff")
    return STAGES if kind == "corrupt" else WHENS


class Fault(Section, frozen=True, kw_only=True, omit_defaults=True):
    kind: FaultKind
    when: When | None = None  # unset: see `point`
    at_ms: Annotated[float, Meta(ge=0, le=1e12)] | None = None  # in place of `when`: from the pass's start
    rate: Annotated[float, Meta(ge=0, le=1)] | None = None  # with neither rate nor request: every request
    request: Annotated[int, Meta(ge=0)] | None = None  # index in the workload; it strikes in every pass
    target: Target | None = None
    worker: Literal["prefill", "decode"] | None = None  # unset: the worker where the point is reached
    rank: Annotated[int, Meta(ge=0)] | None = None  # unset: all of them. Of a copy: the one that receives
    after: Annotated[int, Meta(ge=0)] = 0  # how often the request may pass the point first: see `COUNTED`
    after_others: bool = False  # wait until the request's faults that are listed before it have fired
    ms: Annotated[float, Meta(ge=-3_600_000, le=3_600_000)] = 50  # how long it lasts; a clock's offset
    for_ms: Annotated[float, Meta(ge=0, le=3_600_000)] = (
        0  # how long it goes on striking, from the first time
    )
    preempt: bool = True  # whether a `reset` first preempts the running requests
    breaks_contract: bool = False  # do to vLLM what none of its own parts does; a hunt never draws it

    @property
    def point(self) -> When | Literal["timed"]:
        if self.at_ms is not None:
            return "timed"
        if self.when:
            return self.when
        if self.kind in ("retry", "reject", *CALL_KINDS) or self.target == "heartbeat":
            return "handoff"
        if self.kind in ARMED_KINDS:
            return "loading"
        return "decode"

    @property
    def aim(self) -> Target | None:
        return self.target or TARGETS.get(self.kind, (None,))[0]

    @property
    def duration_ns(self) -> int:
        return round(self.ms * 1e6)

    @property
    def window_ns(self) -> int:
        return round(self.for_ms * 1e6)

    def refuses_hand_off(self, target: str) -> bool:
        """When it strikes a call of that kind. An engine may then shun its peer for a while."""
        return self.kind == "library_refusal" and target in HAND_OFF_CALLS

    def __str__(self) -> str:
        moment = self.point if self.at_ms is None else f"{self.at_ms:g} ms"
        place = "" if self.rank is None else f" on rank {self.rank}"
        aim = f" ({self.aim})" if self.aim else "" if self.preempt else " (preempting nobody)"
        return f"{self.kind}{aim}{place} at {moment}{f', for {self.for_ms:g} ms' * bool(self.for_ms)}"


class StruckCall(Fault, frozen=True, kw_only=True):
    """A fault, with the call that it turned out to strike."""

    call: str

    def __str__(self) -> str:
        late = f" by {self.ms:g} ms" * self.kind.endswith("_delay")
        return f"{self.kind} of `{self.call}`{late}{f', for {self.for_ms:g} ms' * bool(self.for_ms)}"
