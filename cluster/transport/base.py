"""The contract that every transport keeps, and the card by which a worker introduces itself."""

import socket
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

from msgspec import Struct

from cluster.protocol.errors import RunError
from cluster.protocol.ids import Address

Blocks = Sequence[int]


class TransportError(Exception):
    """A transport cannot start, or cannot join two workers."""


class UnstoppableCopy(RunError):
    """A copy has failed, and may still be writing. No block of its target is safe, so the run must end."""


class Signature(Struct, frozen=True):
    """What must be equal on two workers for a page to mean the same on both."""

    model: str
    dtype: str
    layout: str


class Identity(Struct, frozen=True):
    """Who a worker is within one run."""

    address: Address
    signature: Signature
    ip: str  # its node's; a listener binds nothing else
    secret: bytes  # the run's


class Card(Struct, frozen=True):
    """What a peer needs to reach a worker's pool. It is exchanged once; copies then name block ids."""

    address: Address
    signature: Signature
    blocks: int
    offers: dict[str, bytes]  # by transport, best first


class Link(Protocol):
    """A way to one peer's pool, used by one thread at a time.

    A copy moves whole pages in the order given, and returns how many leading pages are known to be whole.
    Once it has returned, however it went, none of its bytes lands. One that cannot promise that raises
    `UnstoppableCopy`.
    """

    def pull(self, theirs: Blocks, ours: Blocks) -> int: ...

    def push(self, ours: Blocks, theirs: Blocks) -> int: ...

    def cut(self) -> None:
        """From any thread: the peer is dead, so stop waiting for it."""


class Transport(Protocol):
    """Built from a `PageBuffer` and an `Identity`. It and `connect` raise `TransportError`."""

    offer: bytes

    def connect(self, peer: Address, offer: bytes) -> Link: ...

    def shut_out(self, peer: Address) -> None:
        """That peer was declared dead. In case it is only cut off, let it write here no more."""

    def close(self) -> None: ...


def host_key() -> str:
    """Equal in two processes only if they run on one kernel and see the same process ids."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot} {Path('/proc/self/ns/pid').readlink()}"
    except OSError:
        return socket.gethostname()
