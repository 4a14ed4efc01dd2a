"""Takes the place of EAGLE's draft model, whose KV lies in a pool of its own, at the model's slots.

Its KV for a position depends on the tokens up to there, and on the token after. So does its tag.
"""

from collections.abc import Sequence
from typing import NamedTuple

from cluster.protocol.tags import extend_stamps, group_bits
from cluster.protocol.tokens import with_output
from cluster.subjects.sglang.model.batches import Row, hidden_state
from cluster.subjects.sglang.model.kv_layers import KvLayer

_DRAFT_GROUP = 6  # the last that a tag can name


class WrongSlot(NamedTuple):
    rank: int
    position: int
    slot: int


class DraftPass:
    """One request's share of one of the drafter's passes."""

    def __init__(self, row: Row, layers: list[KvLayer], prompt: Sequence[int], namespace: int) -> None:
        """`layers` has the drafter's layer on each rank."""
        self.row, self._layers = row, layers
        tokens, stamps = with_output(prompt, row.end - len(prompt)), list[int]()
        extend_stamps(stamps, tokens[: row.end], namespace=namespace)
        following = [*tokens[1 : row.start + 1], *row.fed]
        self._tags = [
            stamp ^ token + 1 | group_bits(_DRAFT_GROUP)
            for stamp, token in zip(stamps, following, strict=True)
        ]
        # A guess from a wrong state spoils no KV that lasts, so there only the prompt's last state is judged.
        judged = row.guesses_from is None or row.start == row.guesses_from == len(prompt)
        self.has_its_state = not judged or row.hidden == hidden_state(row.rid, row.start, tokens[row.start])

    def run(self) -> WrongSlot | None:
        """Writes its new KV, and gives the first slot that it read and that holds another's."""
        (slots,), start = self.row.slots, self.row.start
        settled = self.row.guesses_from or start
        for rank, layer in enumerate(self._layers):
            layer.write(slots[start:], self._tags[start:])
            if wrong := layer.wrong(slots[:settled], self._tags[:settled]):
                return WrongSlot(rank, wrong[0], slots[wrong[0]])
        return None
