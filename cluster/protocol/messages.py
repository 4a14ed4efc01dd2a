"""What the driver and the workers say to each other. Messages between two parties arrive in order."""

from typing import Literal

from msgspec import Struct

from cluster.protocol.faults import Fault
from cluster.protocol.ids import Address, TransferId
from cluster.protocol.layout import Table
from cluster.protocol.results import Span, Violation
from cluster.protocol.tags import Images
from cluster.protocol.workload import ANYONE, GREEDY, Choice, Likeliest, Piece, Sampling, Tenant

Finish = Literal["stop", "length", "abort", "error", "handoff"]


class Message(Struct, frozen=True):
    """Base of every message."""


class Request(Struct, frozen=True, kw_only=True):
    """One attempt at a client's request. A retry is a new attempt that starts from the output so far."""

    id: int
    attempt: int  # unique in the run
    prompt: tuple[int, ...]
    max_tokens: int
    output: tuple[int, ...] = ()
    stop_tokens: tuple[int, ...] = ()
    sampling: Sampling = GREEDY
    tenant: Tenant = ANYONE
    images: Images = ()
    pieces: tuple[Piece, ...] = ()  # in which its prompt is sent, less the last
    experts_from: int | None = None  # first position whose routed experts the client still lacks
    faults: tuple[tuple[int, Fault], ...] = ()  # those yet to fire, by config index; no engine reads them


class Handoff(Struct, frozen=True, kw_only=True):
    """A prompt's KV, held by a prefill worker under a lease. A subject may add fields in a subclass."""

    lease: TransferId
    request: int
    tokens: int
    tables: tuple[Table, ...]
    granted_ns: int  # on the prefill worker's clock, which means nothing elsewhere
    experts: bytes = b""  # rows of every handed-off token
    early: bool = False  # the prompt is yet to be computed: its proxy sends both legs at once


# From the driver to a worker.


class Submit(Message, frozen=True, kw_only=True):
    request: Request
    prefill_only: bool = False  # stop after the first token and lease the KV
    handoff: Handoff | None = None  # pull this
    earlier_turn: Handoff | None = None  # what a decode worker kept of the prompt's start, to read back
    push_from: Address | None = None  # allocate, then have this worker compute and write the prompt
    refuse: bool = False  # the `reject` fault
    choice: Choice | None = None  # the choices of one call come in a row


class Abort(Message, frozen=True):
    """The client is gone. On a prefill worker it also revokes the attempt's lease."""

    attempt: int


class Fail(Message, frozen=True):
    """The request hits an error inside the worker."""

    attempt: int
    breaks_contract: bool = False  # as the fault has it


class Reset(Message, frozen=True):
    """Forget everything cached."""

    preempt: bool = True


class Evict(Message, frozen=True):
    """Drop every cache entry that nothing pins."""


class PeerDied(Message, frozen=True):
    """That incarnation is known dead: it writes no more."""

    peer: Address


class Probe(Message, frozen=True):
    number: int
    explain: bool = False  # after a violation: say who waits for what, and who holds what


class Strike(Message, frozen=True):
    """A fault's moment has come: its time, or its point on another worker."""

    index: int
    fault: Fault
    request: int


# Between workers.


class Heartbeat(Message, frozen=True):
    lease: TransferId


class Heartbeats(Message, frozen=True):
    """For all of one issuer's leases at once."""

    leases: tuple[TransferId, ...]


class Release(Message, frozen=True):
    """The send completion. With `load` set, the sender has read the blocks and asks if the lease held."""

    lease: TransferId
    load: TransferId | None = None
    resend: bool = False


class Released(Message, frozen=True):
    load: TransferId
    held: bool
    resend: bool = False


class PushRequest(Message, frozen=True, kw_only=True):
    """Asks a prefill worker to compute a prompt and write it into the sender's blocks."""

    load: TransferId
    request: Request
    targets: tuple[dict[int, int], ...]  # per group: table index -> the sender's block
    refuse: bool = False  # the `reject` fault


class PushQuery(Message, frozen=True):
    """Asks for a push's completion again or, with `cancel`, for the push to stop."""

    load: TransferId
    cancel: bool = False


class PushDone(Message, frozen=True, kw_only=True):
    """The receive completion of a push: the writer has stopped for good."""

    load: TransferId
    ok: bool
    token: int | None = None  # the first output token, if the prompt got that far
    logprob: float = 0.0
    top: tuple[Likeliest, ...] = ()
    error: str = ""  # the request itself failed on the prefill worker
    prefix_hit: int = 0
    offload_hit: int = 0
    queue_ns: int = 0
    experts: bytes = b""
    resend: bool = False


class PushAck(Message, frozen=True):
    """The completion arrived, so the writer may forget it."""

    load: TransferId


# From a worker to the driver.


class Admission(Struct, frozen=True, kw_only=True):
    """How an attempt began on a worker. It comes with the attempt's first output."""

    prefix_hit: int = 0
    offload_hit: int = 0
    decode_prefix_hit: int = 0
    queue_ns: int = 0
    decode_queue_ns: int = 0
    transfer_ns: int = 0


class Output(Struct, frozen=True, gc=False):
    attempt: int
    offset: int  # of the first of `tokens` in the request's output
    tokens: tuple[int, ...] = ()
    logprobs: tuple[float, ...] = ()
    finish: Finish | None = None
    error: str = ""
    handoff: Handoff | None = None  # with another finish than `handoff`: KV that is kept for a next turn
    admission: Admission | None = None
    experts: bytes = b""  # int16 rows that continue those already sent
    top: tuple[Likeliest, ...] = ()


class Outputs(Message, frozen=True):
    """Everything that one turn of a worker produced."""

    outputs: tuple[Output, ...]


class PrefillFailed(Message, frozen=True):
    """After its early hand-off. The proxy hangs up on the decode leg."""

    attempt: int


class Fired(Message, frozen=True):
    index: int
    request: int
    call: str = ""  # into a library or a socket, if it struck one
    target: str = ""  # what that call is for


class Found(Message, frozen=True):
    violation: Violation
    final: bool = False  # the worker cannot go on, whatever `on_violation` says


class Anomaly(Message, frozen=True):
    """Something that is fine only with a cause, or a cause. `late`: a lease's message came too late."""

    kind: Literal["stray", "expiry", "recompute", "wait", "late"]
    request: int | None
    message: str


ExcuseReason = Literal[
    "batch-failed", "copy-timed-out", "store-lost-object", "hand-off-timed-out", "session-down",
    "retraction-refused", "outcome-lost", "library-fault", "other-choice-ended", "peer-restarted",
]  # fmt: skip
"""docs/checks.md explains each."""


class Excuse(Message, frozen=True):
    """Something went wrong with the request, by no fault of its engine's."""

    reason: ExcuseReason
    request: int
    just_now: bool = False  # so it is no cause of what went wrong well before


class CopyFailed(Message, frozen=True):
    """In the transport itself, not by an injected fault."""

    transfer: TransferId
    request: int
    peer: Address
    outage_ns: int | None = None  # if a test of the link failed too: how long ago the copy began


class Report(Message, frozen=True, kw_only=True):
    """The answer to a probe. Counters and spans are those since the last report."""

    number: int
    busy: bool  # a lane is working, or a fault is holding something back
    timers: bool  # it waits for something that may yet time out
    operations: int  # memory operations ended so far
    computed_tokens: int  # tokens run through the model so far
    holdings: dict[str, int]  # blocks, pins, leases and slots that are not back
    counters: dict[str, int]
    spans: tuple[Span, ...] = ()
    busy_ns: int = 0  # how long the compute lane has worked since the last report
    running: int = 0  # the requests in the steps under way
    waits: tuple[tuple[int, str], ...] = ()  # if asked to explain: a request, and what it waits for
    owners: tuple[tuple[int, int], ...] = ()  # likewise: a block that is held, and the request that wrote it
