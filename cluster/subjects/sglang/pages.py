"""SGLang's KV tensors as one numbered pool of pages. Each slot's key and value hold its tag."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from cluster.protocol import tags
from cluster.protocol.device import Piece
from cluster.protocol.events import Sampled
from cluster.protocol.layout import NO_BLOCK, Layout, Table
from cluster.protocol.tokens import next_token
from cluster.standins.device.regions import Region


class Layer(NamedTuple):
    """The one layer of a group."""

    keys: Any  # one word of each slot
    values: Any
    first_block: int
    to_slots: Callable[[torch.Tensor], torch.Tensor]  # from the ids in a request's row
    allocator: Any  # None if it keeps no list of this layer's free pages


class KvPages:
    """The `Device` of a worker. Page 0 of each of SGLang's pools is a sink, which no request holds."""

    def __init__(self, layout: Layout) -> None:
        self.regions: list[Region] = []
        self.layers: list[Layer] = []
        self._layout, self._size = layout, layout.block_size

    def attach(self, scheduler: Any) -> None:
        allocator = scheduler.token_to_kv_pool_allocator
        pool, unified = allocator.get_kvcache(), scheduler.enable_unified_memory
        spaces = (
            list(allocator.id_spaces().values()) if scheduler.is_hybrid_swa else None
        )  # full, then window
        for number, group in enumerate(self._layout.groups):
            keys, values = pool.get_key_buffer(number), pool.get_value_buffer(number)
            # Unified memory gives both groups their pages from one buffer.
            first = 0 if unified else sum(len(layer.keys) // self._size for layer in self.layers)
            own = getattr(
                allocator, "swa_attn_allocator" if group.window else "full_attn_allocator", allocator
            )
            self.layers.append(
                Layer(
                    _words(keys)[:, 0],
                    _words(values)[:, -1],
                    first,
                    spaces[number].ids if spaces else lambda ids: ids,
                    None if unified else own,
                )
            )
            interleaved = keys.stride(0) > keys[0].numel()
            for tensor in [min(keys, values, key=torch.Tensor.data_ptr)] if interleaved else [keys, values]:
                page_bytes = self._size * tensor.stride(0) * tensor.element_size()
                pages = len(tensor) // self._size
                self.regions.append(Region(tensor.data_ptr(), page_bytes, page_bytes, pages, 0, first))

    def table(self, group: int, slots: list[int]) -> Table:
        """By the last slot of each page, since a window may begin in mid-page."""
        first = self.layers[group].first_block
        ends = slots[self._size - 1 :: self._size] + (slots[-1:] if len(slots) % self._size else [])
        return tuple([first + slot // self._size if slot >= self._size else NO_BLOCK for slot in ends])

    def blocks_of(self, row: torch.Tensor) -> set[int]:
        """Those that a row of SGLang's request table names and its allocators do not count as free."""
        blocks: set[int] = set()
        for layer in self.layers:
            pages = {slot // self._size for slot in layer.to_slots(row.long()).tolist()} - {0}
            if layer.allocator:
                pages.difference_update(layer.allocator.get_all_free_pages().tolist())
            blocks.update(layer.first_block + page for page in pages)
        return blocks

    def forward(self, pieces: Sequence[Piece]) -> list[Sampled]:
        size = self._size
        for piece in pieces:
            for group, (layer, table) in enumerate(zip(self.layers, piece.tables, strict=True)):
                for position, stamp in enumerate((piece.stamps or ())[piece.start :], piece.start):
                    slot = (table[position // size] - layer.first_block) * size + position % size
                    layer.keys[slot] = layer.values[slot] = stamp | tags.group_bits(group)
        tokens = [(next_token(piece.tokens[-1], len(piece.tokens)),) * piece.samples for piece in pieces]
        return [Sampled(each, (0.0,) * len(each)) for each in tokens]

    def launch(self, pieces: Sequence[Piece]) -> Callable[[], list[Sampled]]:
        return self.forward(pieces).copy

    def keep_drafts(self, pieces: Sequence[Piece]) -> None:
        raise AssertionError("SGLang runs without drafts")

    def read_tags(self, blocks: Sequence[int]) -> Callable[[], list[list[int]]]:
        pages = []
        for block in blocks:
            layer, start = self._find(block)
            keys = layer.keys[start : start + self._size].tolist()
            values = layer.values[start : start + self._size].tolist()
            pages.append(
                keys if keys == values else np.where(np.equal(keys, values), keys, tags.DAMAGED).tolist()
            )
        return lambda: pages

    def corrupt(self, block: int, slot: int, rank: int = 0) -> None:
        layer, start = self._find(block)
        layer.keys[start + slot] = layer.values[start + slot] = tags.DAMAGED

    def zero(self, blocks: Sequence[int]) -> None:
        raise AssertionError("SGLang zeroes no page on the compute lane")

    def replay(self, pieces: Sequence[Piece]) -> None:
        raise AssertionError("SGLang is given no private group")

    def _find(self, block: int) -> tuple[Layer, int]:
        layer = self.layers[-1] if block >= self.layers[-1].first_block else self.layers[0]
        return layer, (block - layer.first_block) * self._size


def _words(tensor: torch.Tensor) -> Any:
    return tensor.as_subclass(torch.Tensor)[:, 0].view(torch.int64).numpy()
