"""The memory and model behind a worker's compute lane: real tensors live, tags alone in the simulator."""

from collections.abc import Callable, Sequence
from typing import Protocol

from msgspec import Struct

from cluster.protocol.events import Sampled
from cluster.protocol.layout import Table
from cluster.protocol.workload import Sampling


class Piece(Struct, gc=False):
    """A chunk whose true position and tokens are known: it runs `tokens[start:]`."""

    request: int
    tokens: list[int]
    start: int
    tables: tuple[Table, ...]
    samples: int  # sample after each of this many last positions
    sampling: Sampling
    stamps: list[int] | None  # one per token; None, and no tag is written, if no check or expert needs them
    experts: bool = False  # return the routed experts of each token run


class Device(Protocol):
    """Its pool starts with every byte 0xFF. All calls come from the compute lane."""

    def zero(self, blocks: Sequence[int]) -> None:
        """Clear whole pages, tags included."""

    def replay(self, pieces: Sequence[Piece]) -> None:
        """Rebuild the private groups as they would be at each piece's start, from the
        `Layout.replay_tokens` tokens before it. Write only the window - 1 positions before the start."""

    def forward(self, pieces: Sequence[Piece]) -> list[Sampled]:
        """Run one step, writing each new slot's KV and tag. Each result has `samples` tokens.

        Attention reads whole blocks under a mask: those that hold positions from start - window + 1 to the
        piece's end or, in a ring, all of them before any is overwritten.
        """

    def launch(self, pieces: Sequence[Piece]) -> Callable[[], list[Sampled]]:
        """Queue a `forward`. Calling the result waits for it: that is a step's one wait for a GPU."""

    def keep_drafts(self, pieces: Sequence[Piece]) -> None:
        """A recurrent state cannot be rolled back, so `forward` folds drafts into scratch states only. These
        are its pieces again, less the rejected drafts: bring their states up to their ends."""

    def read_tags(self, blocks: Sequence[int]) -> Callable[[], list[list[int]]]:
        """Snapshot these pages' tags, in lane order and without a device sync. Calling the result
        after the step gives a list of tags per block."""

    def corrupt(self, block: int, slot: int, rank: int = 0) -> None:
        """Overwrite one slot's KV with wrong but finite values, and its tag with `tags.DAMAGED`."""
