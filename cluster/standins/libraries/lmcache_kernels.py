"""The CUDA kernel with which LMCache's in-process connector copies tokens, as a copy on a stream."""

from typing import Any

import numpy as np

from cluster.standins.device.streams import current_stream
from cluster.standins.host import this_host
from cluster.standins.world import unsupported

_HEADS_FIRST = {"NL_X_NB_NH_BS_CS": True, "NL_X_NB_BS_NH_CS": False, "NL_X_NB_BS_HS": False}


def multi_layer_kv_transfer(
    chunk: Any,
    layer_addresses: Any,
    slot_mapping: Any,
    device: object,
    pool_slots: int,
    direction: Any,
    kv_format: Any,
    block_size: int = 0,
    head_size: int = 0,
    skip_prefix_n_tokens: int = 0,
    block_stride_elems: int = 0,
) -> None:
    """`chunk` is by K or V, layer, token and width. A head of the pool has its K and V side by side, so each
    half of a token's bytes goes to one plane of the chunk."""
    if kv_format.name not in _HEADS_FIRST:
        unsupported(f"LMCache's kernel for the KV format {kv_format.name}")
    planes, layers, tokens, width = chunk.shape
    row = planes * width
    head = head_size if _HEADS_FIRST[kv_format.name] else row
    piece = int(np.gcd(head, width))
    slots = np.array(slot_mapping.tolist())
    moved = skip_prefix_n_tokens + np.flatnonzero(slots[skip_prefix_n_tokens:] >= 0)
    layer, token, at = np.meshgrid(np.arange(layers), moved, np.arange(0, row, piece), indexing="ij")
    block, offset = np.divmod(slots[token], block_size)
    in_pool = (
        block * (block_stride_elems or block_size * row)
        + (at // head * block_size + offset) * head
        + at % head
    )
    in_chunk = ((at // width * layers + layer) * tokens + token) * width + at % width
    size = chunk.element_size()
    ends = [np.array(layer_addresses.tolist())[layer] + in_pool * size, chunk.data_ptr() + in_chunk * size]
    sources, targets = [each.ravel().tolist() for each in (ends if direction.name == "D2H" else ends[::-1])]
    this_host().register(chunk.data_ptr(), chunk.nbytes, keep=chunk)
    if sources:
        current_stream().copy(sources, targets, [piece * size] * len(sources), may_raise=False)


class LMCacheKernels:
    multi_layer_kv_transfer = staticmethod(multi_layer_kv_transfer)

    def __getattr__(self, name: str) -> Any:
        unsupported(f"LMCache's kernel {name}")
