"""`ranks`, for a real engine: each rank builds its own batch, and all must come to the same one.

Once they have, rank 0's pass launches the step for all of them, as one operation.
"""

from typing import Any

from cluster.protocol.ids import DRIVER
from cluster.protocol.messages import Found
from cluster.protocol.outbox import Outbox
from cluster.protocol.results import Violation
from cluster.subjects.vllm.launches import Launches
from cluster.subjects.vllm.model.tag_model import StepStates, TagMetadata


class RankPass:
    """Listens to one rank's model, and keeps what its latest pass was given."""

    def __init__(self) -> None:
        self.given: list[Any] = []

    def begin(self, token_ids: list[int], positions: list[int]) -> None:
        self.given = [token_ids, positions]

    def attend(self, group: int, layer: int, metadata: TagMetadata) -> None:
        self.given += [metadata.slot_mapping.tolist(), metadata.block_table.tolist()]

    def recur(self, group: int, layer: int, states: StepStates) -> None:
        self.given += states

    def end(self) -> None:
        pass


class FirstRankPass(RankPass):
    """It runs after the others."""

    def __init__(self, launches: Launches, others: list[RankPass], out: Outbox) -> None:
        super().__init__()
        self._launches, self._others, self._out = launches, others, out

    def begin(self, token_ids: list[int], positions: list[int]) -> None:
        super().begin(token_ids, positions)
        self._launches.begin(token_ids, positions)

    def attend(self, group: int, layer: int, metadata: TagMetadata) -> None:
        super().attend(group, layer, metadata)
        self._launches.attend(group, layer, metadata)

    def recur(self, group: int, layer: int, states: StepStates) -> None:
        super().recur(group, layer, states)
        self._launches.recur(group, layer, states)

    def end(self) -> None:
        for rank, other in enumerate(self._others, 1):
            if other.given != self.given:
                message = f"rank {rank} runs other tokens than rank 0, or runs them in other blocks"
                violation = Violation("ranks", message, worker=self._out.me.name, rule="different-steps")
                self._out.send(DRIVER, Found(violation, final=True))
            other.given = []
        self._launches.end()
