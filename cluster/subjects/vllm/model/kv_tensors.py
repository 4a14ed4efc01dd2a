"""Tags in vLLM's own KV tensors. Every word of a slot holds the tag, mixed with its layer, head and place."""

import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from cluster.protocol.tags import DAMAGED, POISON, ZERO
from cluster.standins.device.regions import Region
from cluster.standins.errors import SimulatorError
from cluster.subjects.vllm.model.shards import Dealing, dealing_of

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
        self._ranks = [each.rank for each in by_rank]
        self._words = [as_words(each.pages).swapaxes(1, 2) for each in by_rank]  # block, slot, head, word
        _, self._kernel_size, heads, width = self._words[0].shape
        self._block_size, self.number, self._page_bytes = block_size, layer.number, layer.page_bytes
        ranks, everywhere = len(by_rank), min(len(by_rank) * heads, layer.total_heads)
        self._salts = [
            salts_of(layer.number, rank * everywhere // ranks + np.arange(heads), width, flavour)
            for rank in range(ranks)
        ]
        self.salts = np.concatenate(self._salts).ravel()
        for words in self._words:
            words[...] = POISON
            words[: block_size // self._kernel_size] = ZERO  # the null block, as vLLM allocates it

    def regions(self) -> list[Region]:
        """A layout that puts heads outside blocks has a region for each head."""
        regions, split = [], self._block_size // self._kernel_size
        for rank, words in zip(self._ranks, self._words, strict=True):
            whole = words.strides[2] < words.strides[0] or words.shape[2] == 1
            for piece in [words] if whole else np.moveaxis(words, 2, 0):
                size = max(piece[0].nbytes * split, self._page_bytes * whole)
                stride, pages = piece.strides[0] * split, len(piece) // split
                regions.append(Region(piece.ctypes.data, stride, size, pages, self.number, rank=rank))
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
        self._words[rank % len(self._words)][
            (*divmod(block * self._block_size + slot, self._kernel_size), 0, 0)
        ] ^= 1


class ShardedKv(LayerKv):
    """One layer's KV under decode context parallelism."""

    def __init__(self, shards: Sequence[LayerKv], dealing: Dealing) -> None:
        self._shards, self._dealing, self.salts = shards, dealing, shards[0].salts
        self.number = shards[0].number
        self._block_size = dealing.block_size * dealing.shards

    def regions(self) -> list[Region]:
        return [region for shard in self._shards for region in shard.regions()]

    def write(self, slots: Any, written: Any) -> None:
        holders, there = self._dealing.split(slots)
        for number, shard in enumerate(self._shards):
            shard.write(there[holders == number], written[holders == number])

    def read(self, slots: Any) -> Any:
        holders, there = self._dealing.split(slots)
        found = np.stack([shard.read(there) for shard in self._shards])
        return np.take_along_axis(found, holders[None, ..., None], axis=0)[0]

    def damage(self, block: int, slot: int, rank: int) -> None:
        holder, there = self._dealing.split(slot)
        self._shards[holder].damage(block, there, rank // len(self._shards))


class KvTensors:
    """The groups share one pool: a block's bytes are the same memory whichever group holds it."""

    def __init__(self, groups: Mapping[int, Sequence[LayerKv]], drafter: Sequence[LayerKv]) -> None:
        self.drafter = drafter  # its layers, which share the first group's blocks
        self.groups = groups  # each one's layers, by its number; Mamba's are not here
        self._salts = {n: np.concatenate([each.salts for each in layers]) for n, layers in groups.items()}

    def regions(self) -> list[Region]:
        layers = [layer for each in (*self.groups.values(), self.drafter) for layer in each]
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
    flavour = zlib.crc32(name.removesuffix("_e4m3").encode())  # which is what plain `fp8` means
    for rank, runner in enumerate(runners):
        runner.model.take_groups(runner.kv_cache_config.kv_cache_groups)
        for layer in (*runner.model.layers, *runner.model.draft_layers):
            layer.rank, layer.shard = rank, runner.dcp_rank
    # A pipeline stage knows only the groups in which it has a layer.
    groups = [next(filter(None, each)) for each in zip(*[each.model.groups for each in runners], strict=True)]
    runners[0].model.groups, dealing = groups, dealing_of(runners[0])

    def kv_of(by_rank: Sequence[Any]) -> LayerKv:
        shards = [[each for each in by_rank if each.shard == shard] for shard in range(dealing.shards)]
        found = [LayerKv(each, size, flavour) for each in shards]
        return ShardedKv(found, dealing) if dealing.shards > 1 else found[0]

    return KvTensors(
        {
            number: list(map(kv_of, layers_by_rank(runners, number)))
            for number, group in enumerate(groups)
            if group["kind"] != "recurrent"
        },
        list(map(kv_of, layers_by_rank(runners, 0, drafters=True))),
    )


def layers_by_rank(runners: Sequence[Any], group: int, drafters: bool = False) -> list[list[Any]]:
    """For each layer of the group, that layer on every rank that has it. It numbers them across stages."""
    by_name: dict[str, list[Any]] = {}
    for layer in [layer for each in runners for layer in (*each.model.layers, *each.model.draft_layers)]:
        if layer.group == group:
            by_name.setdefault(layer.layer_name, []).append(layer)
            layer.number = list(by_name).index(layer.layer_name)
    of_drafter = {layer.layer_name for layer in runners[-1].model.draft_layers}
    return [layers for name, layers in by_name.items() if (name in of_drafter) == drafters]
