"""What a pure node asks its runtime to do. Operations on one lane run in the order they were issued."""

from collections.abc import Sequence
from typing import Literal

from msgspec import Struct

from cluster.protocol.cost import Work
from cluster.protocol.ids import Address, Memory, TransferId
from cluster.protocol.layout import Table
from cluster.protocol.messages import Message, Request
from cluster.protocol.results import Status
from cluster.protocol.workload import Likeliest

Lane = Literal["compute", "transfer"]

ALL_LAYERS = -1
"""As a bit mask. Two operations on different layers of a block do not touch the same bytes."""

EVERY_RANK = -1

PENDING = -1
"""Stands for the token that the step before this one will have sampled."""


class Command(Struct, frozen=True):
    """Base of every command."""


class Zero(Command, frozen=True):
    """Compute lane. Ends in `ComputeDone`."""

    op: int
    blocks: tuple[int, ...]
    owners: tuple[tuple[int, int], ...]  # per block: (request, group)
    rank: int | None = None  # where each rank zeroes its own part; unset: every rank's
    layers: int = ALL_LAYERS
    drafting: bool = False  # it is the pass of an engine's drafter, which writes KV there and not zeros


class Chunk(Struct, frozen=True, gc=False):
    """One request's share of a step."""

    run: int  # names the request's stay in the batch; after a preemption it gets a new one
    request: Request
    start: int  # as planned: the true start is lower by the drafts that an earlier step rejects
    tokens: tuple[int, ...]
    tables: tuple[Table, ...]
    sample: bool
    drafts: int = 0  # how many of the last tokens are guesses
    unsure: int = 0  # drafts in earlier steps whose fate was unknown
    context: tuple[int, ...] | None = None  # in a run's first chunk: the tokens before `start`
    replay: bool = False  # rebuild the private groups at `start` first
    experts: bool = False  # return the routed experts of its tokens
    corrupt: bool = False  # the `corrupt` fault
    dropped: tuple[int, ...] = ()  # stamps of a session's dropped tokens, which its blocks may still hold
    partial_prompt: bool = False  # another worker computes the prompt's end, whose KV may still be loaded
    corrupt_rank: int | None = None  # the only one that `corrupt` strikes
    head_slice: int = 0  # set only inside a rank

    def rejected(self, sampled: int) -> int:
        """How many of its drafts failed, given how many tokens it gave."""
        return self.drafts + 1 - sampled if self.drafts else 0


def work_of(chunks: Sequence[Chunk]) -> Work:
    prompt_tokens = squares = context = batch = 0
    for chunk in chunks:
        start, count = chunk.start, len(chunk.tokens)
        if count - chunk.drafts == 1 and start >= len(chunk.request.prompt):
            context += start
            batch += count
        else:
            prompt_tokens += count
            squares += (start + count) ** 2 - start**2
    return Work(prompt_tokens, squares, context, batch)


class Forward(Command, frozen=True):
    """Compute lane. Ends in `ComputeDone`."""

    op: int
    chunks: tuple[Chunk, ...]
    ended: tuple[int, ...] = ()  # runs that will have no further chunk
    layers: int = ALL_LAYERS


class Copy(Command, frozen=True, kw_only=True):
    """Copies whole pages, in the order given. One end is the issuer's pool.

    It runs on the transfer lane and ends in `CopyDone`; with `op` set, on the compute lane, and ends in
    `ComputeDone`.
    """

    transfer: TransferId
    request: int
    source: Memory
    target: Memory
    source_blocks: tuple[int, ...]
    target_blocks: tuple[int, ...]
    op: int | None = None
    layers: int = ALL_LAYERS
    spans: tuple[tuple[int, int], ...] = ()  # of a page's bytes: all that it writes in any, if that is known
    fails_on: int | None = None  # the `transfer_fail` fault, for this receiving rank or `EVERY_RANK`
    ranks: tuple[int, int] | None = None  # at its source and its target, where each rank copies alone

    def rank_on(self, worker: Address) -> int | None:
        """The rank whose part of that worker's pool it touches."""
        return self.ranks and self.ranks[self.target == Memory(worker)]

    @property
    def lane(self) -> Lane:
        return "transfer" if self.op is None else "compute"


class Hold(Command, frozen=True):
    """Keeps a lane busy for a while. It has no completion."""

    lane: Lane
    duration_ns: int
    rank: int | None = None  # unset: every rank's


class Send(Command, frozen=True):
    """A message to a dead incarnation is lost."""

    to: Address
    message: Message


class SetTimer(Command, frozen=True):
    """Ends in `TimerFired` with the same token. It cannot be cancelled."""

    delay_ns: int
    token: object


class Restart(Command, frozen=True):
    """From the driver: end this worker, report `WorkerLost` once it is dead, start the next incarnation,
    and report `WorkerReady`."""

    worker: Address
    rank: int = 0  # the one to kill. The others must follow


class Deliver(Command, frozen=True):
    """From the driver, for a request that came as `ClientSubmit`: new tokens, and how it ended if it has."""

    request: int
    tokens: tuple[int, ...]
    logprobs: tuple[float, ...]
    experts: bytes = b""
    status: Status | None = None
    reason: str = ""
    top: tuple[Likeliest, ...] = ()
    cached_tokens: int = 0  # of its prompt, where that was first served


# A node's remaining commands are for the monitor around it, and never reach a runtime.


class Poll(Command, frozen=True):
    """Asks for a copy's completion again, if the copy has ended."""

    transfer: TransferId


class Published(Command, frozen=True):
    """A block was cached or stored, or its hash announced, as holding a request's tokens up to `end`."""

    where: Literal["pool", "host", "experts"]
    request: Request
    end: int
    group: int = 0
    block: int = -1  # in the pool or the offload tier; none for an announcement


class Cached(Command, frozen=True):
    """From a watch on a cache, not from the engine: a block, or ~slot of the offload tier, has entered it."""

    block: int


class Freed(Command, frozen=True):
    """For a story: these blocks of the pool are held no more."""

    blocks: tuple[int, ...]


class Evicted(Command, frozen=True):
    """For a story: these blocks, or ~slots of the offload tier, have left their cache."""

    blocks: tuple[int, ...]


class Served(Command, frozen=True):
    """Cached blocks were handed to a request as a hit."""

    where: Literal["pool", "host"]
    request: Request
    blocks: tuple[int, ...]


class Admitted(Command, frozen=True):
    """An attempt starts, or starts again, with this many tokens' KV in place."""

    attempt: int
    tokens: int
    only_promised: bool = False  # its wait for a load of that many is over, though the load may have failed


class LoadEnded(Command, frozen=True):
    """A receive completion took effect."""

    load: TransferId
    ok: bool = True  # otherwise the request computes what it did not get, or fails


class Preempted(Command, frozen=True):
    """A running attempt lost its blocks, and waits to start again."""

    attempt: int


class PeerWrite(Command, frozen=True):
    """Another worker has begun to write into this one's pool."""

    copy: Copy


class PeerWriteEnded(Command, frozen=True):
    transfer: TransferId


class Stray(Command, frozen=True):
    """A completion changed nothing, since nothing waited for it."""

    side: Literal["receive", "send"]
    transfer: TransferId


class Expired(Command, frozen=True):
    """A lease ran out."""

    lease: TransferId
