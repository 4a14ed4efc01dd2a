"""SGLang's KV tensors as words. Every word of a slot holds its tag, with the number of its KV head."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from sglang.srt.runtime_context import get_parallel

from cluster.protocol.ranks import slices_held
from cluster.protocol.tags import slice_bits


class KvLayer:
    """One layer of one rank's pool. With MLA it has one tensor of latents, and otherwise keys and values."""

    def __init__(
        self, runner: Any, number: int, to_slots: Callable[[torch.Tensor], torch.Tensor] | None = None
    ) -> None:
        pool = runner.token_to_kv_pool
        self.to_slots = to_slots or (lambda ids: ids)  # from the ids in a request's row
        self.tensors = [pool.get_key_buffer(number)]
        self.tensors += [] if runner.use_mla_backend else [pool.get_value_buffer(number)]
        self.words = [each.as_subclass(torch.Tensor).view(torch.int64).numpy() for each in self.tensors]
        heads = 1 if runner.use_mla_backend else runner.model_config.get_total_num_kv_heads()
        rank, ranks = get_parallel().tp_rank, get_parallel().tp_size
        self._heads = np.array([[slice_bits(head)] for head in slices_held(rank, ranks, heads)])

    def write(self, slots: list[int], tags: list[int]) -> None:
        for words in self.words:
            words[slots] = np.array(tags, np.int64)[:, None, None] ^ self._heads

    def read(self, slots: list[int]) -> Any:
        """For each slot, the tag that each of its words has. That of the right head names no head."""
        found = np.concatenate([words[slots] for words in self.words], axis=2)
        return np.where(found > 0, found ^ self._heads, found).reshape(len(slots), -1)

    def wrong(self, slots: list[int], tags: list[int]) -> list[int]:
        """The places among those slots at which any word lacks its tag."""
        return np.flatnonzero((tags != self.read(slots).T).any(axis=0)).tolist() if slots else []

    def spans(self, slots: list[int]) -> list[range]:
        """The addresses of their first tensor's bytes."""
        start, step, size = self.tensors[0].data_ptr(), self.words[0].strides[0], self.words[0][0].nbytes
        return [range(start + slot * step, start + slot * step + size) for slot in slots]


def layers_of(scheduler: Any) -> list[KvLayer]:
    """Of the calling rank. One for each group: full attention, and then any window."""
    runner, allocator = scheduler.tp_worker.model_runner, scheduler.token_to_kv_pool_allocator
    spaces = list(allocator.id_spaces().values()) if scheduler.is_hybrid_swa else None
    return [
        KvLayer(runner, number, spaces[number].ids if spaces else None)
        for number in range(scheduler.model_config.num_hidden_layers)
    ]
