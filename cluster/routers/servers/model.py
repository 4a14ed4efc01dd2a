"""The tag model as a server needs it: it checks every slot that it reads, and its output shows the result."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch

from cluster.protocol.tags import extend_stamps, group_bits
from cluster.routers.notes import Misread, Note, Started
from cluster.routers.words import WRONG_KV, token_after
from cluster.standins.patching import after, nothing
from cluster.subjects.vllm.model.engine import runners_of
from cluster.subjects.vllm.model.kv_tensors import kv_tensors_of
from cluster.subjects.vllm.model.tag_model import TagMetadata, TagModel

_MARGIN = 1000.0  # of the one likely token's logit, so that every temperature samples it


class ServedTagModel(TagModel):
    listener: Any

    def forward(self, input_ids: torch.Tensor, positions: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
        super().forward(input_ids, positions)
        return torch.tensor(self.listener.next_tokens(len(input_ids)))[:, None]

    def compute_logits(self, hidden_states: torch.Tensor) -> torch.Tensor:
        return _MARGIN * torch.nn.functional.one_hot(hidden_states[:, 0], WRONG_KV + 1)


class Chunk(NamedTuple):
    request: str
    start: int
    rows: slice  # of the batch's tokens
    stamps: Any  # of all the request's tokens up to the chunk's end


class SlotChecker:
    """The tag model's listener. What a slot should hold follows from the tokens that this engine was sent."""

    recur = end = nothing

    def __init__(self, core: Any, tell: Callable[[Note], None]) -> None:
        self._requests, self._tell = core.scheduler.requests, tell
        self._groups = core.vllm_config.model_config.hf_config.tag_groups
        self._block_size = core.vllm_config.cache_config.block_size
        (runner,) = runners_of(core)
        self._kv = kv_tensors_of([runner]).groups
        self._stamps: dict[str, list[int]] = {}
        self._misread: set[str] = set()
        self._chunks: list[Chunk] = []
        self._batch: Any = None
        after(runner, "prepare_inputs", lambda batch, *_, **__: setattr(self, "_batch", batch))
        runner.model.listen(self)

    def forget(self, request: str) -> None:
        self._stamps.pop(request, None)
        self._misread.discard(request)

    def begin(self, token_ids: list[int], positions: list[int]) -> None:
        names, self._chunks = self._batch.req_ids, []
        for name, (low, high) in zip(names, pairwise(self._batch.query_start_loc_np.tolist()), strict=False):
            start = positions[low]
            if name not in self._stamps:
                self._tell(Started(name, start))
            stamps = self._stamps.setdefault(name, [])
            del stamps[start:]
            cached = self._requests[name].all_token_ids[len(stamps) : start]
            extend_stamps(stamps, [*cached, *token_ids[low:high]])
            self._chunks.append(Chunk(name, start, slice(low, high), np.array(stamps)))

    def attend(self, group: int, layer: int, metadata: TagMetadata) -> None:
        """All write before any reads, since one request can hit blocks that another fills in this pass."""
        window, size = self._groups[group]["window"], self._block_size
        for chunk in self._chunks:
            tags = chunk.stamps[chunk.start :] | group_bits(group)
            self._kv[group][layer].write(metadata.slot_mapping.numpy()[chunk.rows], tags)
        for table, chunk in zip(metadata.page_table, self._chunks, strict=False):
            read = np.arange(max(0, chunk.start + 1 - window) if window else 0, len(chunk.stamps))
            slots = table[read // size] * size + read % size
            wrong = self._kv[group][layer].differ(slots, chunk.stamps[read] | group_bits(group))
            if wrong.any() and chunk.request not in self._misread:
                self._misread.add(chunk.request)
                block, offset = divmod(int(slots[wrong][0]), size)
                tag = int(self._kv[group][0].snapshot([block])[0, offset, 0])  # this word has no salt
                self._tell(
                    Misread(chunk.request, int(wrong.sum()), len(read), int(read[wrong][0]), block, tag)
                )

    def next_tokens(self, count: int) -> list[int]:
        """For each token of the batch. Only a chunk's last is sampled from."""
        tokens = [WRONG_KV] * count
        for chunk in self._chunks:
            if chunk.request not in self._misread:
                tokens[chunk.rows.stop - 1] = token_after(int(chunk.stamps[-1]))
        return tokens
