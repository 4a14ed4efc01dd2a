"""Stand-ins for SGLang's kernels that copy, zero, digest or allocate KV."""

import ctypes
import zlib
from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.disaggregation.checksum import state_entry_rows
from sglang.srt.mem_cache.allocator import paged
from sglang.srt.mem_cache.pool_host.mla import MLATokenToKVPoolHost

from cluster.standins.device.streams import current_stream
from cluster.standins.host import this_host
from cluster.standins.world import unsupported


def move_pages(raw: Any, targets: Any, sources: Any, count: int, page_bytes: int) -> None:
    moved = targets != sources
    pages = raw[: count * page_bytes].view(count, page_bytes)
    if addresses := _addresses_of(pages, targets[moved], 1):
        current_stream().copy(
            _addresses_of(pages, sources[moved], 1), addresses, [page_bytes] * len(addresses)
        )


def zero_pages(raw: Any, ids: Any, count: int, page_bytes: int) -> None:
    if targets := _addresses_of(raw[: count * page_bytes].view(count, page_bytes), ids, 1):
        zeros = torch.zeros(page_bytes, dtype=torch.uint8)
        this_host().register(zeros.data_ptr(), page_bytes, keep=zeros)
        current_stream().copy([zeros.data_ptr()] * len(targets), targets, [page_bytes] * len(targets))


def bind_zero_pages(real: Callable[..., Any], raw: Any, *tables: Any, **keywords: Any) -> Any:
    """SGLang's own code binds them, and zeroes a buffer that nobody reads."""
    ids = real(torch.empty(raw.shape, dtype=raw.dtype), *tables, **keywords)
    zero_pages(raw, ids, keywords["num_pages"], keywords["page_bytes"])
    return ids


def store_to_host(pool: Any, device_pool: Any, host_ids: Any, device_ids: Any, io_backend: str) -> None:
    device, host = _slot_addresses(pool, range(pool.layer_num), host_ids, device_ids)
    current_stream().copy(device, host, [pool.token_stride_size] * len(host))


def load_from_host(
    pool: Any, device_pool: Any, host_ids: Any, device_ids: Any, layer: int, io_backend: str, **_: object
) -> None:
    if 0 <= layer < pool.layer_num:
        device, host = _slot_addresses(pool, range(layer, layer + 1), host_ids, device_ids)
        current_stream().copy(host, device, [pool.token_stride_size] * len(host))


def copy_pages(
    pool: Any, source: Any, target: Any, source_ids: Any, target_ids: Any, io_backend: str
) -> None:
    """Between unified memory and its host tier."""
    sources, targets = _addresses_of(source, source_ids, 1), _addresses_of(target, target_ids, 1)
    current_stream().copy(sources, targets, [pool.item_bytes] * len(sources))


def _slot_addresses(pool: Any, layers: range, host_ids: Any, device_ids: Any) -> tuple[list[int], list[int]]:
    if pool.layout not in ("layer_first", "page_first", "page_first_direct"):
        unsupported(f"the copy kernels of the host layout {pool.layout}")
    device: list[int] = []
    host: list[int] = []
    for layer in layers:
        for on_device, on_host in _tensors_of(pool, layer):
            device += _addresses_of(on_device, device_ids, 1)
            host += _addresses_of(
                on_host, host_ids, pool.page_size if pool.layout == "page_first_direct" else 1
            )
    return device, host


def _tensors_of(pool: Any, layer: int) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """A layer's latents, or its keys and values: each on the device and on the host."""
    if isinstance(pool, MLATokenToKVPoolHost):
        return [(pool.device_kv_buffers[layer], pool.data_refs[layer])]
    return [
        (pool.device_k_buffers[layer], pool.k_data_refs[layer]),
        (pool.device_v_buffers[layer], pool.v_data_refs[layer]),
    ]


def _addresses_of(tensor: torch.Tensor, slots: torch.Tensor, slots_per_row: int) -> list[int]:
    start, (row, inner) = tensor.data_ptr(), (tensor.stride(n) * tensor.element_size() for n in (0, 1))
    ids = slots.numpy().tolist()  # a kernel does not wait for its ids, as `Tensor.tolist` would
    return [start + slot // slots_per_row * row + slot % slots_per_row * inner for slot in ids]


def checksum(computer: Any, pages: torch.Tensor, payloads: Any = ()) -> int:
    reads: list[tuple[Any, ...]] = [(-1, pages, 1)]
    for entry, position in enumerate(computer._entry_positions):
        if payloads[position] is not None:
            reads.append((entry, *state_entry_rows(computer._state_types[entry], payloads[position])))
    current_stream().synchronize()
    digest = 1
    for entry, rows, rows_per_item in reads:
        for start, size in zip(*computer._buffers(entry, rows_per_item), strict=True):
            for row in rows.tolist():
                digest = zlib.adler32(ctypes.string_at(start + row * size, size), digest)
    return digest


class CpuKernel:
    """Runs SGLang's own CPU version of an allocation kernel that unified memory launches regardless."""

    def __init__(self, run: Callable[..., None]) -> None:
        self._run = run

    def __getitem__(self, grid: object) -> Callable[..., None]:
        return self._run


def _alloc_decode(lengths: Any, last: Any, free: Any, out: Any, size: int) -> None:
    paged.alloc_extend_naive(lengths - 1, lengths, last, free, out, size, "cpu")


ALLOC_EXTEND = CpuKernel(lambda *arguments: paged.alloc_extend_naive(*arguments, "cpu"))
ALLOC_DECODE = CpuKernel(_alloc_decode)
