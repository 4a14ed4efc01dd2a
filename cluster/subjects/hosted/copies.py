"""Turns a batch of copies by address into the simulator's copies of pages, one for each request."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Protocol, Self

from cluster.protocol.commands import Command, Copy, PeerWrite, PeerWriteEnded
from cluster.protocol.ids import Address, Memory, TransferId
from cluster.protocol.messages import Request
from cluster.protocol.outbox import Outbox
from cluster.standins.host import BatchCopy, Segment
from cluster.subjects.hosted.lanes import CopyOwner, Job, Lanes
from cluster.subjects.hosted.memory import AddressMap, Location


class CopyObserver(Protocol):
    """The worker that issues the copies."""

    def owner_of_copy(self, read: Location, written: Location) -> CopyOwner | None:
        """The attempt that a copy of this page is for."""

    def copy_issued(self, job: Job) -> None: ...

    def tell_peer(self, peer: Address, note: Command) -> None:
        """Shows a command to another worker's checkers."""


class NoOwner:
    """For a copy that touches no block of a request."""

    def __init__(self) -> None:
        self.request = Request(id=-1, attempt=-1, prompt=(), max_tokens=0)
        self.places: dict[int, tuple[int, int]] = {}


@dataclass(eq=False)
class AddressedJob(Job):
    segments: dict[tuple[int, int], list[Segment]] = field(default_factory=dict)  # by source and target block
    unmoved: int = 0  # pages
    moving: TransferId | None = None  # its name, while it may still move bytes


class PlannedCopy(BatchCopy):
    def __init__(self, copies: "Copies", jobs: list[AddressedJob]) -> None:
        self.jobs, self._copies = jobs, copies

    def start(self, may_fail: bool = True) -> Self:
        for job in self.jobs:
            self._copies.launch(job, may_fail, self.settle)
        self.settle()
        return self

    def start_as_kernel(self) -> None:
        for job in self.jobs:
            self._copies.launch_on_compute_lane(job)

    def unsure(self) -> list[Segment]:
        """What its failed parts did not move, and the last page that each reached."""
        failed = [(list(job.segments.values()), job.unmoved) for job in self.jobs if not job.ok]
        return [segment for pages, unmoved in failed for page in pages[-unmoved - 1 :] for segment in page]

    def settle(self) -> None:
        self.failing = any(job.ok is False for job in self.jobs)
        if all(job.ok is not None for job in self.jobs):
            self.ok = not self.failing


class Copies:
    def __init__(self, memory: AddressMap, lanes: Lanes, out: Outbox, worker: CopyObserver) -> None:
        self._memory, self._lanes, self._out, self._worker = memory, lanes, out, worker
        self._jobs: dict[TransferId, AddressedJob] = {}  # whose bytes may still move

    def plan(self, sources: Sequence[int], targets: Sequence[int], sizes: Sequence[int]) -> PlannedCopy:
        me, jobs = self._out.me, dict[tuple[int, Memory, Memory, tuple[int, int]], AddressedJob]()
        slots: dict[tuple[Location, Memory], int] = {}  # a block's pieces in host memory make one slot
        for whole in zip(sources, targets, sizes, strict=True):
            for segment, read, written in self._memory.split(me, Segment(*map(int, whole))):
                attempt = self._worker.owner_of_copy(read, written) or NoOwner()
                in_pools = [end.rank for end in (read, written) if end.block is not None] or [0]
                ranks = in_pools[0], in_pools[-1]  # host memory counts as that of the rank which copies
                key = (attempt.request.attempt, read.memory, written.memory, ranks)
                job = jobs.get(key) or jobs.setdefault(
                    key, AddressedJob(attempt, read.memory, [], written.memory, [], layers=0, ranks=ranks)
                )
                job.layers |= read.layers | written.layers
                if written.block is not None:
                    job.spans.add((written.place, written.place + segment.size))
                source = self._page(read, segment.source, written, slots)
                target = self._page(written, segment.target, read, slots)
                job.segments.setdefault((source, target), []).append(segment)
        for job in jobs.values():
            job.source_blocks, job.target_blocks = zip(*job.segments, strict=True)
            job.layers = job.layers or -1
            self._worker.copy_issued(job)
        return PlannedCopy(self, list(jobs.values()))

    def launch(self, job: AddressedJob, may_fail: bool, on_end: Callable[[], None]) -> None:
        job.may_fail, job.on_start = may_fail, partial(self._started, job)
        job.on_end = partial(self._ended, job, on_end)
        self._lanes.start(job)

    def launch_on_compute_lane(self, job: AddressedJob) -> None:
        copy = self._lanes.command_for(job, self._out.next_op())
        self._started(job, copy)
        self._lanes.compute(copy)

    def move(self, copy: Copy, first: int, stop: int) -> None:
        """The simulator has reached these pages. A fault may have cut `copy` out of the one issued."""
        job = self._jobs[copy.transfer]
        for pair in zip(copy.source_blocks[first:stop], copy.target_blocks[first:stop], strict=True):
            for segment in job.segments[pair]:
                segment.move()
            job.unmoved -= 1
        if not job.unmoved:
            self._stopped(job)

    def stop_all(self) -> None:
        for job in list(self._jobs.values()):
            self._stopped(job)

    def owners_of(self, addresses: Sequence[int]) -> Iterator[CopyOwner]:
        """The attempts that a load into these addresses is for."""
        for address in addresses:
            place = self._memory.locate(self._out.me, int(address))
            if owner := self._worker.owner_of_copy(
                place._replace(memory=self._lanes.host, block=None), place
            ):
                yield owner

    def _page(
        self, end: Location, address: int, other: Location, slots: dict[tuple[Location, Memory], int]
    ) -> int:
        if end.block is not None:
            return end.block
        if other.block is None:
            return self._memory.slot(address)
        key = (other._replace(layers=0, room=0, place=0), end.memory)
        if key not in slots:
            slots[key] = self._memory.slot(address)
        return slots[key]

    def _started(self, job: AddressedJob, copy: Copy) -> None:
        self._stopped(job)  # an earlier try
        self._jobs[copy.transfer], job.unmoved, job.moving = job, len(job.segments), copy.transfer
        if self._writes_peer(job):
            self._worker.tell_peer(job.target.owner, PeerWrite(copy))

    def _ended(self, job: AddressedJob, on_end: Callable[[], None], _: bool) -> None:
        self._stopped(job)
        on_end()

    def _stopped(self, job: AddressedJob) -> None:
        if transfer := job.moving:
            job.moving = None
            del self._jobs[transfer]
            if self._writes_peer(job):
                self._worker.tell_peer(job.target.owner, PeerWriteEnded(transfer))

    def _writes_peer(self, job: Job) -> bool:
        return job.target.tier == "pool" and job.target != self._lanes.pool
