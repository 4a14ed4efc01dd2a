"""Tags in vLLM's own KV tensors. Every word of a slot holds the tag, mixed with its layer, head and place."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from cluster.protocol.tags import DAMAGED, POISON, ZERO
from cluster.standins.device.regions import Region
from cluster.standins.errors import SimulatorError
from cluster.subjects.vllm.model.shape import KV_HEADS, heads_held

MIX = 0x9E3779B1  # small enough that a misplaced word still shows whose it was


class KvTensors:
    """The groups share one pool: a block's bytes are the same memory whichever group holds it.

    `by_rank` has each rank's groups, and each group's layers. A slot is the ranks' heads side by side.
    """

    def __init__(self, by_rank: Sequence[Sequence[Sequence[torch.Tensor]]]) -> None:
        for groups in by_rank:
            places = {
                tuple((each.data_ptr(), each.shape, each.stride()) for each in layers) for layers in groups
            }
            if len(places) != 1:
                raise SimulatorError(
                    "kvrig expects vLLM's KV cache groups to lie over one another, and these do not"
                )
        # By layer and rank: block, slot, head, word.
        self._words = [
            [each.as_subclass(torch.Tensor).view(torch.int64).numpy().swapaxes(1, 2) for each in ranks]
            for ranks in zip(*[groups[0] for groups in by_rank], strict=True)
        ]
        _, self._block_size, _, width = self._words[0][0].shape
        salts = (np.arange(len(self._words) * KV_HEADS * width) * MIX).reshape(-1, KV_HEADS, width)
        self._rank_salts = [salts[:, heads_held(rank, len(by_rank))] for rank in range(len(by_rank))]
        self._salts = np.concatenate(self._rank_salts, axis=1)
        for ranks in self._words:
            for words in ranks:
                words[...] = POISON

    def regions(self) -> list[Region]:
        """A layout that puts heads outside blocks has a region for each head."""
        regions = []
        for layer, ranks in enumerate(self._words):
            for rank, words in enumerate(ranks):
                whole = words.strides[2] < words.strides[0]
                for piece in [words] if whole else words.swapaxes(0, 2).swapaxes(1, 2):
                    regions.append(
                        Region(
                            piece.ctypes.data, piece.strides[0], piece[0].nbytes, len(piece), layer, rank=rank
                        )
                    )
        return regions

    def write(self, layer: int, slots: Any, written: Any) -> None:
        blocks, offsets = np.divmod(slots, self._block_size)
        for words, salts in zip(self._words[layer], self._rank_salts, strict=True):
            words[blocks, offsets] = written[:, None, None] ^ salts[layer]

    def differ(self, layer: int, slots: Any, expected: Any) -> Any:
        """For each slot of one layer, whether it holds anything but that tag."""
        blocks, offsets = np.divmod(slots, self._block_size)
        found = np.concatenate([words[blocks, offsets] for words in self._words[layer]], axis=1)
        return (found != expected[:, None, None] ^ self._salts[layer]).any(axis=(1, 2))

    def damage(self, block: int, slot: int, rank: int = 0) -> None:
        self._words[0][rank][block, slot, 0, 0] ^= 1

    def snapshot(self, layer: int, blocks: Sequence[int]) -> Any:
        return np.concatenate([words[list(blocks)] for words in self._words[layer]], axis=2)

    def decode(self, snapshots: Sequence[Any]) -> list[list[int]]:
        """Gives a tag for each slot of each block, from a snapshot of each layer. A slot whose words
        disagree was copied in part, or from the wrong layer or head, and reads as damaged."""
        raw = np.stack(snapshots, axis=2)
        raw = raw.reshape(*raw.shape[:2], -1)
        first = raw[..., :1]  # its salt is zero
        whole = (raw ^ self._salts.ravel() == first).all(-1)
        if not whole.all():
            whole |= (raw == first).all(-1) & ((first[..., 0] == ZERO) | (first[..., 0] == POISON))
        found: list[list[int]] = np.where(whole, first[..., 0], DAMAGED).tolist()
        return found


def kv_tensors_of(runners: Sequence[Any], kinds: Sequence[str]) -> KvTensors:
    """`runners` are by rank, and `kinds` by group."""
    theirs = [sorted(group.layer_names) for group in runners[0].kv_cache_config.kv_cache_groups]
    ours = [sorted(layer.layer_name for layer in layers_of(runners[0], n)) for n in range(len(kinds))]
    if theirs != ours:
        raise SimulatorError(
            f"vLLM put the tag model's layers into other KV cache groups than kvrig's: {theirs}"
        )
    groups = [number for number, kind in enumerate(kinds) if kind != "recurrent"]
    return KvTensors([[[layer.kv_cache for layer in layers_of(each, n)] for n in groups] for each in runners])


def layers_of(runner: Any, group: int) -> list[Any]:
    return [layer for layer in runner.model.layers if layer.group == group]
