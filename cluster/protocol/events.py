"""What a runtime tells a pure node."""

from msgspec import Struct

from cluster.protocol.ids import Address, TransferId
from cluster.protocol.messages import Message
from cluster.protocol.results import Violation
from cluster.protocol.workload import Likeliest, WorkItem


class Event(Struct, frozen=True):
    """Base of every event."""


class Received(Event, frozen=True):
    sender: Address
    message: Message


class TimerFired(Event, frozen=True):
    token: object


class Sampled(Struct, frozen=True, gc=False):
    """What one chunk gave: the drafts that held and one token more, or nothing in mid-prompt."""

    tokens: tuple[int, ...] = ()
    logprobs: tuple[float, ...] = ()
    experts: bytes = b""  # an int16 row for each token of the chunk, rejected drafts included
    top: tuple[Likeliest, ...] = ()  # for each token, if the request asks


class ComputeDone(Event, frozen=True):
    op: int
    results: tuple[Sampled, ...] = ()  # per chunk
    violations: tuple[Violation, ...] = ()
    started_ns: int = 0
    ended_ns: int = 0


class CopyDone(Event, frozen=True):
    """The copy has stopped for good. Only its first `copied` pages are known to be whole."""

    transfer: TransferId
    ok: bool
    copied: int
    resend: bool = False
    started_ns: int = 0
    ended_ns: int = 0
    link_down: bool = False  # after it failed, a test of the link did too


# To the driver only.


class Start(Event, frozen=True):
    """Every worker is ready."""


class WorkerLost(Event, frozen=True):
    """That incarnation is dead, whether by `Restart` or by itself."""

    worker: Address
    cause: str
    external: bool = False  # its node was lost, which is no fault of the worker's


class WorkerReady(Event, frozen=True):
    worker: Address


class HeldUp(Event, frozen=True):
    """`cost.delays` has made a message late, or one ahead of it has."""

    message: Message
    requests: frozenset[int]  # by their place in the workload; none if it does not say
    from_ns: int
    until_ns: int


class ClientSubmit(Event, frozen=True):
    """A request from outside the workload. The caller numbers these from 0."""

    request: int
    item: WorkItem
    arrival_ns: int | None = None  # when the server first saw it, on the driver's clock


class ClientAbort(Event, frozen=True):
    request: int
    stop_string: bool = False  # its text reached one, so it counts as finished


class OutputWrong(Event, frozen=True):
    """From the check that follows a server's outputs."""

    violation: Violation


class Drain(Event, frozen=True):
    """No more outside requests will come."""
