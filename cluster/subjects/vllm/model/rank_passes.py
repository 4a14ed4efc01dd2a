"""Joins the ranks' forward passes into one, for a listener that knows nothing of ranks.

The ranks wait for one another at each layer, as their collectives make them do. Each has built its own batch,
and all must have come to the same one.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from cluster.standins.device.collectives import Meeting
from cluster.subjects.vllm.model.tag_model import PassListener, StepStates, TagMetadata


class JoinedPass:
    def __init__(self, listener: PassListener, ranks: int, on_difference: Callable[[str], None]) -> None:
        self.listener, self._on_difference = listener, on_difference
        self._meeting = Meeting(range(ranks))

    def join(self, rank: int, given: Any, call: Callable[[], None]) -> None:
        self._meeting.meet(rank, (given, call), self._call_once)

    def _call_once(self, by_rank: list[tuple[Any, Callable[[], None]]]) -> None:
        (first, call), *others = by_rank
        for rank, (given, _) in enumerate(others, 1):
            if given != first:
                self._on_difference(
                    f"rank {rank} runs other tokens than rank 0, or runs them in other blocks"
                )
        call()


class RankPass:
    """Listens to one rank's model."""

    def __init__(self, joined: JoinedPass, rank: int) -> None:
        self._join, self._listener = partial(joined.join, rank), joined.listener
        self.experts = self._listener.experts

    def begin(self, token_ids: list[int], positions: list[int]) -> None:
        self._join([token_ids, positions], partial(self._listener.begin, token_ids, positions))

    def attend(self, group: int, layer: int, metadata: TagMetadata) -> None:
        given = [metadata.slot_mapping.tolist(), metadata.block_table.tolist()]
        self._join(given, partial(self._listener.attend, group, layer, metadata))

    def recur(self, group: int, layer: int, states: StepStates) -> None:
        self._join(states, partial(self._listener.recur, group, layer, states))

    def end(self) -> None:
        self._join(None, self._listener.end)


def listen_to_ranks(runners: list[Any], listener: PassListener, on_difference: Callable[[str], None]) -> None:
    joined = JoinedPass(listener, len(runners), on_difference)
    for rank, runner in enumerate(runners):
        runner.model.listen(RankPass(joined, rank) if len(runners) > 1 else listener)
