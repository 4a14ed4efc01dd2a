"""Tags in vLLM's own KV tensors. Every word of a slot holds the tag, mixed with its layer, head and place."""

import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from cluster.protocol.tags import DAMAGED, POISON, ZERO
from cluster.standins.device.regions import Region
from cluster.standins.errors import SimulatorError

_MIX = 0x9E3779B1


def salts_of(layer: int, heads: Any, width: int, flavour: int = 0) -> Any:
    """By head and word. That of the first word of the first layer's first head is zero."""
    return (layer << 20 | heads[:, None] << 10 | np.arange(width)) * (_MIX + flavour)


def tags_in(words: Any, salts: Any) -> Any:
    """Of each row of words. One whose words disagree was copied in part, or from the wrong layer or head,
    and reads as damaged."""
    first = words[..., 0]
    found = first ^ salts[0]
    whole = (words ^ salts == found[..., None]).all(-1)
    if whole.all():
        return found
    blank = (words == first[..., None]).all(-1) & ((first == ZERO) | (first == POISON))
    return np.where(whole, found, np.where(blank, first, DAMAGED))


def as_words(tensor: torch.Tensor) -> Any:
    if tensor.shape[-1] * tensor.element_size() % 8:
        raise SimulatorError(
            f"kvrig needs 8 bytes for each tag, and a head's KV is {tensor.shape[-1]} of {tensor.dtype}"
        )
    return tensor.as_subclass(torch.Tensor).view(torch.int64).numpy()


class LayerKv:
    """One layer's KV on every rank. A slot is the ranks' heads side by side."""

    def __init__(self, by_rank: Sequence[Any], block_size: int, flavour: int) -> None:
        layer = by_rank[0]
        self._words = [as_words(each.pages).swapaxes(1, 2) for each in by_rank]  # block, slot, head, word
        _, self._kernel_size, heads, width = self._words[0].shape
        self._block_size, self._number, self._page_bytes = block_size, layer.number, layer.page_bytes
        ranks, everywhere = len(by_rank), min(len(by_rank) * heads, layer.total_heads)
        self._salts = [
            salts_of(layer.number, rank * everywhere // ranks + np.arange(heads), width, flavour)
            for rank in range(ranks)
        ]
        self.salts = np.concatenate(self._salts).ravel()
        for words in self._words:
            words[...] = POISON

    def regions(self) -> list[Region]:
        """A layout that puts heads outside blocks has a region for each head."""
        regions, split = [], self._block_size // self._kernel_size
        for rank, words in enumerate(self._words):
            whole = words.strides[2] < words.strides[0] or words.shape[2] == 1
            for piece in [words] if whole else np.moveaxis(words, 2, 0):
                size = max(piece[0].nbytes * split, self._page_bytes * whole)
                stride, pages = piece.strides[0] * split, len(piece) // split
                regions.append(Region(piece.ctypes.data, stride, size, pages, self._number, rank=rank))
        return regions

    def write(self, slots: Any, written: Any) -> None:
        blocks, offsets = np.divmod(slots, self._kernel_size)
        for words, salts in zip(self._words, self._salts, strict=True):
            words[blocks, offsets] = written[:, None, None] ^ salts

    def read(self, slots: Any) -> Any:
        """A copy of each slot's words."""
        blocks, offsets = np.divmod(slots, self._kernel_size)
        found = np.concatenate([words[blocks, offsets] for words in self._words], axis=-2)
        return found.reshape(*slots.shape, len(self.salts))

    def differ(self, slots: Any, expected: Any) -> Any:
        """For each slot, whether it holds anything but that tag."""
        return (self.read(slots) != expected[:, None] ^ self.salts).any(axis=1)

    def snapshot(self, blocks: Sequence[int]) -> Any:
        """By block, slot and word."""
        return self.read(np.array(blocks, np.int64)[:, None] * self._block_size + np.arange(self._block_size))

    def damage(self, block: int, slot: int, rank: int) -> None:
        self._words[rank][(*divmod(block * self._block_size + slot, self._kernel_size), 0, 0)] ^= 1


class KvTensors:
    """The groups share one pool: a block's bytes are the same memory whichever group holds it."""

    def __init__(self, groups: Mapping[int, Sequence[LayerKv]]) -> None:
        self.groups = groups  # each one's layers, by its number; Mamba's are not here
        self._salts = {n: np.concatenate([each.salts for each in layers]) for n, layers in groups.items()}

    def regions(self) -> list[Region]:
        layers = [layer for each in self.groups.values() for layer in each]
        return list(dict.fromkeys(region for layer in layers for region in layer.regions()))

    def decode(self, group: int, snapshots: Sequence[Any]) -> list[list[int]]:
        """Gives a tag for each slot of each block, from a snapshot of each layer."""
        found: list[list[int]] = tags_in(np.concatenate(snapshots, axis=2), self._salts[group]).tolist()
        return found


def kv_tensors_of(runners: Sequence[Any]) -> KvTensors:
    """`runners` are by rank."""
    settings = runners[0].vllm_config
    size, precision = settings.cache_config.block_size, settings.cache_config.cache_dtype
    # KV of another precision is other KV, even where it takes as many bytes.
    name = str(settings.model_config.dtype if precision == "auto" else precision).removeprefix("torch.")
    flavour = zlib.crc32(name.encode())
    for runner in runners:
        runner.model.take_groups(runner.kv_cache_config.kv_cache_groups)
    return KvTensors(
        {
            number: [LayerKv(each, size, flavour) for each in layers_by_rank(runners, number)]
            for number, group in enumerate(runners[0].model.groups)
            if group["kind"] != "recurrent"
        }
    )


def layers_by_rank(runners: Sequence[Any], group: int) -> list[tuple[Any, ...]]:
    """For each layer of the group, that layer on every rank."""
    mine = [[layer for layer in runner.model.layers if layer.group == group] for runner in runners]
    return list(zip(*mine, strict=True))
