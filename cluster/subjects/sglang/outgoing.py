"""Follows a prefill worker's writes into its peers: whose each is, and what became of it."""

from collections.abc import Callable

from msgspec.structs import replace

from cluster.protocol.commands import ALL_LAYERS, Command, PeerWrite, PeerWriteEnded
from cluster.protocol.ids import DRIVER, Address, TransferId
from cluster.protocol.messages import Excuse, ExcuseReason
from cluster.protocol.outbox import Outbox
from cluster.subjects.hosted.copies import AddressedJob
from cluster.subjects.hosted.lanes import Job
from cluster.subjects.sglang.frontend import RoutedRequest
from cluster.subjects.sglang.incoming import IncomingWrite, IncomingWrites
from cluster.subjects.sglang.model.senders import sending_room

_MOONCAKE_TIMEOUT_NS = 30 * 10**9
_SESSION_DOWN = "is not alive"

Receiver = Callable[[RoutedRequest], tuple[IncomingWrites, RoutedRequest]]
"""Gives the decode worker's side of a request."""


class OutgoingWrites:
    def __init__(
        self,
        out: Outbox,
        speed: float,
        backend: str,
        receiver: Receiver,
        find: Callable[[int], RoutedRequest],
    ) -> None:
        self._out, self._speed, self._backend, self._receiver = out, speed, backend, receiver
        self._timed_out: set[AddressedJob] = set()
        self._find = find
        self._running: dict[AddressedJob, tuple[RoutedRequest, int]] = {}  # with when each began
        self._names: dict[TransferId, RoutedRequest] = {}  # of the copies that `race` knows
        self._broken: set[Address] = set()  # peers to which a copy has failed or timed out

    def sender(self) -> RoutedRequest | None:
        """The request that the calling thread sends."""
        return self._find(room) if (room := sending_room()) else None

    def issued(self, job: Job, routed: RoutedRequest) -> None:
        counters = self._out.counters
        assert isinstance(job, AddressedJob)
        if job.target.tier == "host":  # the first token and its like: a few bytes, which count as one page
            job.attempt, first = routed, next(iter(job.segments))
            job.segments = {first: [each for segments in job.segments.values() for each in segments]}
            job.source_blocks, job.target_blocks = first[:1], first[1:]
        if routed.fate:
            job.layers = 0  # so that it races with nothing here: see `forget_wasted`
        counters[f"loads.{self._backend}"] += job.target.tier == "pool"
        counters[f"stores.{self._backend}"] += job.target.tier == "pool"
        self._running[job] = routed, self._out.now_ns
        incoming, theirs = self._receiver(routed)
        incoming.writes.append(IncomingWrite(job, theirs))

    def settle(self) -> None:
        self._note_timeouts()
        for job, (routed, _) in list(self._running.items()):
            if job.ok is not None:
                del self._running[job]
            if job.ok is False:
                self._broken.add(job.target.owner)
                self._receiver(routed)[0].failed(job, self._out.now_ns)

    def refused(self) -> list[RoutedRequest]:
        """The library has failed the calling thread's copy. Gives the request that it was for."""
        if (routed := self.sender()) and routed.peer:
            self._broken.add(routed.peer)
        return [routed] if routed else []

    def stop(self) -> None:
        """Its process is dead."""
        for job, (routed, _) in self._running.items():
            self._receiver(routed)[0].forget([job])

    def forget_wasted(self, commands: list[Command]) -> list[Command]:
        """Once a request has failed, nobody uses what its copies read, so their pages may be written."""
        wasted = [name for name, routed in self._names.items() if routed.fate]
        self._names = {
            name: each for name, each in self._names.items() if not each.fate and each.ended_ns is None
        }
        return [*map(PeerWriteEnded, wasted), *commands]

    def for_peer(self, note: Command) -> Command:
        """What such a copy writes still matters."""
        if not isinstance(note, PeerWrite):
            return note
        if routed := self.sender():
            self._names[note.copy.transfer] = routed
        return PeerWrite(replace(note.copy, layers=ALL_LAYERS))

    def concluded(self, routed: RoutedRequest, reason: str) -> None:
        """After one failed copy, SGLang's Mooncake backend sends that peer nothing until it has probed it."""
        self.settle()
        if _SESSION_DOWN in reason and routed.peer in self._broken:
            self._excuse(routed, "session-down")

    def _note_timeouts(self) -> None:
        for job, (routed, began_ns) in self._running.items():
            late = (self._out.now_ns - began_ns + 1) * self._speed >= _MOONCAKE_TIMEOUT_NS
            if late and self._backend == "mooncake" and job not in self._timed_out:
                self._timed_out.add(job)
                self._broken.add(job.target.owner)
                self._excuse(routed, "copy-timed-out")

    def _excuse(self, routed: RoutedRequest, reason: ExcuseReason) -> None:
        self._out.send(DRIVER, Excuse(reason, routed.request.id))
