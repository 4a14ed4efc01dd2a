"""The choices that the scheduler leaves to a role, or to a user."""

from collections import deque

from cluster.engine.sequence import Sequence
from cluster.protocol.config import Engine


class Policy:
    """First come, first served."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine

    def next_to_admit(self, waiting: deque[Sequence]) -> Sequence:
        return waiting[0]

    def chunk_tokens(self, seq: Sequence, most: int) -> int:
        """How many known tokens to run in this step, from 1 to `most`."""
        return min(most, self.engine.max_chunk_tokens or most)

    def victim(self, candidates: list[Sequence]) -> Sequence:
        """Whom to preempt. The candidates are younger than the request that lacks blocks, oldest first."""
        return candidates[-1]

    def drafts(self, seq: Sequence, most: int) -> tuple[int, ...]:
        """Guess up to `most` tokens to follow position `seq.scheduled`."""
        return ()
