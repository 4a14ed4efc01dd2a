"""What the stand-ins need of whoever runs them: the simulator, or the script of an exported test.

The host decides when a kernel or a copy ends, and when a message arrives.
"""

import ctypes
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple, Self

from cluster.standins.world import Process, this_thread

Deliver = Callable[[bytes], None]
ZMQ_CHANNEL = "zmq"  # here, since a host is loaded where `zmq` is not installed


class Segment(NamedTuple):
    """Bytes to copy."""

    source: int
    target: int
    size: int

    def move(self) -> None:
        ctypes.memmove(self.target, self.source, self.size)


class BatchCopy:
    """Many segments that end together. `ok` is None until all of them have stopped."""

    ok: bool | None = None
    failing = False  # a part of it has failed, though others may still run

    def start(self, may_fail: bool = True) -> Self:
        """At once, beside the compute stream. Without `may_fail`, a fault only makes it start again."""
        raise NotImplementedError

    def start_as_kernel(self) -> None:
        """On the compute stream, behind what that holds now."""
        raise NotImplementedError

    def unsure(self) -> list[Segment]:
        """Once it has failed: what may not have arrived."""
        raise NotImplementedError


class CallFault(NamedTuple):
    kind: str  # as in a config
    wait: Callable[[], object]  # blocks its caller until the fault's delay is over


class Host:
    """One worker's."""

    def __init__(self, process: Process) -> None:
        self.process = process
        process.attached[Host] = self

    def plan_copy(self, sources: Sequence[int], targets: Sequence[int], sizes: Sequence[int]) -> BatchCopy:
        """Call it when the copy is asked for: by the time that it starts, its blocks may be another's."""
        raise NotImplementedError

    def end_of_kernels(self) -> Callable[[], bool]:
        """The test for the end of every kernel that the compute stream has been given so far."""
        raise NotImplementedError

    def send(self, peer: "Host", channel: str, message: bytes, deliver: Deliver) -> None:
        """Every message between two workers passes here. It arrives when the host calls `deliver`."""
        raise NotImplementedError

    def fault_for(self, call: str, target: str, kinds: Collection[str]) -> CallFault | None:
        """The fault of one of those kinds that strikes this call, if any does."""
        return None

    def skew_clock(self, seconds: float, rank: int | None = None) -> None:
        """Sets its wall clock, as NTP or an operator can. A monotonic clock never jumps."""
        ranks = self.process.ranks
        (ranks[rank] if ranks and rank is not None else self.process).skew_ns = round(seconds * 1e9)

    def register(self, address: int, size: int, keep: object = None, shared: bool = False) -> None:
        """Host memory that copies may touch. A `shared` buffer is a server's."""

    def mark(self, branch: str) -> None:
        """Counts a rare branch."""

    def reached_outside(self, what: str) -> None:
        """A thread did something that no stand-in controls, so the run may not repeat."""

    def excuse(self, reason: str, addresses: Sequence[int]) -> None:
        """The loads of these blocks have failed, by no fault of the engine's."""


def this_host() -> Host:
    """That of the worker whose thread is running."""
    host: Host = this_thread().process.attached[Host]
    return host


def is_starting() -> bool:
    """Whether this thread's worker is building its engine. No copy of the host's can end until it has."""
    return any(each.name == "main" for each in this_thread().process.threads)


def address_of_buffer(buffer: Any) -> int:
    """Of writable host memory that is no tensor. Copies may touch it from now on."""
    memory = (ctypes.c_char * memoryview(buffer).nbytes).from_buffer(buffer)
    this_host().register(ctypes.addressof(memory), len(memory), keep=memory)
    return ctypes.addressof(memory)


def move_at_once(sources: Sequence[int], targets: Sequence[int], sizes: Sequence[int]) -> None:
    for each in zip(sources, targets, sizes, strict=True):
        Segment(*each).move()


def socket_fault(sender: Process, call: str, can_break: bool = True) -> CallFault | None:
    """For a message that a worker sends: it is late, or it is lost with its connection."""
    host: Host | None = sender.attached.get(Host)
    kinds = ("socket_delay", "disconnect") if can_break else ("socket_delay",)
    return host.fault_for(call, "socket", kinds) if host else None


def send_message(sender: Process, receiver: Process, channel: str, message: bytes, deliver: Deliver) -> None:
    """A server beside the workers has no host, and a message within a worker crosses no network."""
    if sender is not receiver and Host in sender.attached and Host in receiver.attached:
        sender.attached[Host].send(receiver.attached[Host], channel, message, deliver)
    else:
        deliver(message)
