"""SGLang's KV tensors as one numbered pool of pages. A block is the same page on every rank."""

from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch

from cluster.protocol import tags
from cluster.protocol.device import Piece
from cluster.protocol.events import Sampled
from cluster.protocol.layout import NO_BLOCK, Layout, Table
from cluster.protocol.tokens import next_token
from cluster.standins.device.regions import Region
from cluster.standins.patching import around
from cluster.subjects.sglang.model.kv_layers import KvLayer
from cluster.subjects.sglang.model.server import RankScheduler

_ALLOCATOR_CALLS = "alloc", "alloc_extend", "alloc_decode", "free", "free_page_ids", "free_group_end"


class Layer(NamedTuple):
    """The one layer of a group."""

    kv: list[KvLayer]  # by rank
    first_block: int
    allocators: list[Any]  # by rank, if they keep lists of this layer's free pages


class KvPages:
    """The `Device` of a worker. Page 0 of each of SGLang's pools is a sink, which no request holds."""

    def __init__(self, layout: Layout) -> None:
        self.regions: list[Region] = []
        self.layers: list[Layer] = []
        self.drafter: list[KvLayer] = []  # its layer on each rank, whose blocks are the first group's
        self.draft_passes: deque[Callable[[], None]] = (
            deque()
        )  # on the compute lane, as steps without a chunk
        self._layout, self._size = layout, layout.block_size

    def attach(self, ranks: list[RankScheduler]) -> None:
        whole = [rank.scheduler.token_to_kv_pool_allocator for rank in ranks]
        first, unified = 0, ranks[0].scheduler.enable_unified_memory
        for number, group in enumerate(self._layout.groups):
            name = "swa_attn_allocator" if group.window else "full_attn_allocator"
            kv = [rank.layers[number] for rank in ranks]
            self.layers.append(
                Layer(kv, first, [] if unified else [getattr(each, name, each) for each in whole])
            )
            for rank, own in enumerate(kv):
                self._add_regions(own, rank, first)
            # Unified memory gives both groups their pages from one buffer.
            first += 0 if unified else len(kv[0].tensors[0]) // self._size
        self.drafter = [layer for rank in ranks for layer in rank.draft_layers]
        for rank, own in enumerate(self.drafter):
            self._add_regions(own, rank, 0)

    def watch(self, on_change: Callable[[list[int], list[int]], None]) -> None:
        """From now on it calls that with the blocks that an allocator's call has taken, and has freed."""

        def compare(layer: Layer, call: Any, *arguments: Any, **keywords: Any) -> Any:
            before = set(layer.allocators[0].get_all_free_pages().tolist())
            result = call(*arguments, **keywords)
            now = set(layer.allocators[0].get_all_free_pages().tolist())
            taken, freed = (
                [layer.first_block + page for page in each] for each in (before - now, now - before)
            )
            on_change(taken, freed)
            return result

        for layer in self.layers:
            for call in _ALLOCATOR_CALLS if layer.allocators else ():
                around(layer.allocators[0], call, partial(compare, layer))

    def _add_regions(self, kv: KvLayer, rank: int, first_block: int) -> None:
        keys = kv.tensors[0]
        interleaved = keys.stride(0) > keys[0].numel()
        for tensor in [min(kv.tensors, key=torch.Tensor.data_ptr)] if interleaved else kv.tensors:
            page_bytes = self._size * tensor.stride(0) * tensor.element_size()
            pages = len(tensor) // self._size
            self.regions.append(
                Region(tensor.data_ptr(), page_bytes, page_bytes, pages, 0, first_block, rank)
            )

    def table(self, group: int, slots: list[int]) -> Table:
        """By the last slot of each page, since a window may begin in mid-page."""
        first = self.layers[group].first_block
        ends = slots[self._size - 1 :: self._size] + (slots[-1:] if len(slots) % self._size else [])
        return tuple([first + slot // self._size if slot >= self._size else NO_BLOCK for slot in ends])

    def blocks_of(self, row: torch.Tensor, rank: int) -> set[int]:
        """Those that a row of SGLang's request table names and its allocators do not count as free."""
        blocks: set[int] = set()
        for layer in self.layers:
            pages = {slot // self._size for slot in layer.kv[rank].to_slots(row.long()).tolist()} - {0}
            if layer.allocators:
                pages.difference_update(layer.allocators[rank].get_all_free_pages().tolist())
            blocks.update(layer.first_block + page for page in pages)
        return blocks

    def forward(self, pieces: Sequence[Piece]) -> list[Sampled]:
        if not pieces:
            self.draft_passes.popleft()()
        size = self._size
        for piece in pieces:
            for group, (layer, table) in enumerate(zip(self.layers, piece.tables, strict=True)):
                new = range(piece.start, len(piece.stamps or ()))
                slots = [(table[each // size] - layer.first_block) * size + each % size for each in new]
                stamps = (piece.stamps or [])[piece.start :]
                for kv in layer.kv:
                    kv.write(slots, [stamp | tags.group_bits(group) for stamp in stamps])
        tokens = list(map(_sampled, pieces))
        return [Sampled(each, (0.0,) * len(each)) for each in tokens]

    def launch(self, pieces: Sequence[Piece]) -> Callable[[], list[Sampled]]:
        return self.forward(pieces).copy

    def keep_drafts(self, pieces: Sequence[Piece]) -> None:
        raise AssertionError("SGLang is given no recurrent state")

    def read_tags(self, blocks: Sequence[int]) -> Callable[[], list[list[int]]]:
        """A slot whose words differ, on one rank or between them, is damaged."""
        pages: list[list[int]] = []
        for layer, run in groupby(blocks, self._layer_of):
            starts = [(block - layer.first_block) * self._size for block in run]
            slots = [start + slot for start in starts for slot in range(self._size)]
            words = np.hstack([kv.read(slots) for kv in layer.kv])
            alike = (words == words[:, :1]).all(axis=1)
            pages += np.where(alike, words[:, 0], tags.DAMAGED).reshape(-1, self._size).tolist()
        return lambda: pages

    def corrupt(self, block: int, slot: int, rank: int = 0) -> None:
        layer = self._layer_of(block)
        for words in layer.kv[rank].words:
            words[(block - layer.first_block) * self._size + slot] = tags.DAMAGED

    def zero(self, blocks: Sequence[int]) -> None:
        raise AssertionError("SGLang zeroes no page on the compute lane")

    def replay(self, pieces: Sequence[Piece]) -> None:
        raise AssertionError("SGLang is given no private group")

    def _layer_of(self, block: int) -> Layer:
        return self.layers[-1] if block >= self.layers[-1].first_block else self.layers[0]


def _sampled(piece: Piece) -> tuple[int, ...]:
    ends = range(len(piece.tokens) - piece.samples + 1, len(piece.tokens) + 1)
    return tuple(next_token(piece.tokens[end - 1], end) for end in ends)
