"""Tags in vLLM's own Mamba states. Each word holds the tag, mixed with its layer and its place."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from cluster.protocol.tags import DAMAGED, POISON, ZERO
from cluster.standins.errors import SimulatorError
from cluster.subjects.vllm.model.kv_tensors import MIX, layers_of
from cluster.subjects.vllm.model.shape import LAYERS_PER_GROUP, STATE_HEADS, STATE_SIZE

# In words: x, B and C of the convolution, then the heads. Each of these is shared out among the ranks.
_SECTIONS = (STATE_HEADS, STATE_HEADS * STATE_SIZE, STATE_HEADS * STATE_SIZE, STATE_HEADS)


class StateTensors:
    """`by_rank` has each layer's convolution state and heads' state."""

    def __init__(self, by_rank: Sequence[Sequence[Sequence[torch.Tensor]]]) -> None:
        self._parts: list[tuple[Any, Any]] = []  # words by block, and their salts
        places = np.arange(LAYERS_PER_GROUP * sum(_SECTIONS)).reshape(LAYERS_PER_GROUP, -1)
        for rank, layers in enumerate(by_rank):
            for layer, (conv, heads) in enumerate(layers):
                sections = np.split(places[layer] * MIX, np.cumsum(_SECTIONS)[:-1])
                *channels, own_heads = (np.split(section, len(by_rank))[rank] for section in sections)
                self._parts += [(_words(conv), np.concatenate(channels)), (_words(heads), own_heads)]

    def write(self, blocks: Sequence[int], written: Any) -> None:
        for words, salts in self._parts:
            words[list(blocks)] = written[:, None] ^ salts

    def read(self, blocks: Sequence[int]) -> list[int]:
        """A tag for each block. A state whose words disagree was copied in part, or to the wrong place."""
        raw = np.concatenate([words[list(blocks)] for words, _ in self._parts], axis=1)
        first = raw[:, :1]  # its salt is zero
        whole = (raw ^ np.concatenate([salts for _, salts in self._parts]) == first).all(1)
        whole |= (raw == first).all(1) & np.isin(first[:, 0], (ZERO, POISON))
        found: list[int] = np.where(whole, first[:, 0], DAMAGED).tolist()
        return found


def _words(state: torch.Tensor) -> Any:
    words = state.as_subclass(torch.Tensor).view(torch.int64)
    return words.view(len(words), -1).numpy()


def state_tensors_of(runners: Sequence[Any]) -> StateTensors:
    """For a `full` group and a `recurrent` one. Copies are told apart by attention's pages, so each state
    must lie within one."""
    for runner in runners:
        for attention, mamba in zip(layers_of(runner, 0), layers_of(runner, 1), strict=True):
            pages, conv = attention.kv_cache, mamba.kv_cache[0]
            if (pages.data_ptr(), pages.stride(0)) != (conv.data_ptr(), conv.stride(0)):
                raise SimulatorError("kvrig expects vLLM's Mamba states to lie over attention's pages")
    return StateTensors([[layer.kv_cache for layer in layers_of(runner, 1)] for runner in runners])
