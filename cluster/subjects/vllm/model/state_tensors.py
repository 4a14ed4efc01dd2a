"""Tags in vLLM's own Mamba states. Each word holds the tag, mixed with its layer and its place."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from cluster.protocol.tags import POISON
from cluster.subjects.vllm.model.kv_tensors import as_words, layers_by_rank, salts_of, tags_in
from cluster.subjects.vllm.model.shape import NULL_BLOCK


class StateTensors:
    """Of one group. A layer's `sections()` are the parts of its state, each of them by block and head, with
    the number of heads that all the ranks share out."""

    def __init__(self, layers: Sequence[Sequence[Any]]) -> None:
        self._parts: list[tuple[Any, Any]] = []  # words by block, and their salts
        for by_rank in layers:
            for rank, layer in enumerate(by_rank):
                for place, (section, total) in enumerate(layer.sections()):
                    words = as_words(section.flatten(2))
                    words[NULL_BLOCK + 1 :] = POISON
                    heads = rank * total // len(by_rank) + np.arange(words.shape[1])
                    self._parts.append((words, salts_of(layer.number << 4 | place, heads, words.shape[2])))
        self._salts = np.concatenate([salts.ravel() for _, salts in self._parts])

    def write(self, blocks: Sequence[int], written: Any) -> None:
        for words, salts in self._parts:
            words[list(blocks)] = written[:, None, None] ^ salts

    def read(self, blocks: Sequence[int]) -> list[int]:
        """A tag for each block."""
        rows = [words[list(blocks)].reshape(len(blocks), -1) for words, _ in self._parts]
        found: list[int] = tags_in(np.concatenate(rows, axis=1), self._salts).tolist()
        return found


def state_tensors_of(runners: Sequence[Any]) -> dict[int, StateTensors]:
    """By the number of each recurrent group."""
    groups = enumerate(runners[0].model.groups)
    return {
        n: StateTensors(layers_by_rank(runners, n)) for n, group in groups if group["kind"] == "recurrent"
    }
