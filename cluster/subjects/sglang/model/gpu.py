"""Stand-ins for what SGLang asks of a GPU, beyond the streams and events that every engine shares."""

import ctypes
import zlib
from collections.abc import Callable
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
from sglang.srt.disaggregation.checksum import state_entry_rows
from sglang.srt.mem_cache.allocator import paged

from cluster.standins.device.streams import Stream, StreamEvent, StreamWork, current_stream, use_stream
from cluster.standins.world import unsupported, wait_until


class HostStream(Stream):
    """For a stream that SGLang puts tensor operations on. On a CPU those run at once, so the host must wait
    here wherever the stream would."""

    def _put(self, work: StreamWork) -> None:
        super()._put(work)
        wait_until(self.mark())


def torch_with_a_gpu() -> ModuleType:
    """For the decode queues, which publish a request's pages in another way when they find a GPU."""
    module = ModuleType("torch")
    vars(module).update(vars(torch))
    vars(module)["cuda"] = SimpleNamespace(
        is_available=lambda: True,
        Stream=HostStream,
        Event=StreamEvent,
        stream=use_stream,
        current_stream=current_stream,
    )
    return module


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
    sources, targets = _addresses(source, source_ids, 1), _addresses(target, target_ids, 1)
    current_stream().copy(sources, targets, [pool.item_bytes] * len(sources))


def _slot_addresses(pool: Any, layers: range, host_ids: Any, device_ids: Any) -> tuple[list[int], list[int]]:
    if pool.layout not in ("layer_first", "page_first", "page_first_direct"):
        unsupported(f"the copy kernels of the host layout {pool.layout}")
    device: list[int] = []
    host: list[int] = []
    for layer in layers:
        for on_device, on_host in (
            (pool.device_k_buffers[layer], pool.k_data_refs[layer]),
            (pool.device_v_buffers[layer], pool.v_data_refs[layer]),
        ):
            device += _addresses(on_device, device_ids, 1)
            host += _addresses(on_host, host_ids, pool.page_size if pool.layout == "page_first_direct" else 1)
    return device, host


def _addresses(tensor: torch.Tensor, slots: torch.Tensor, slots_per_row: int) -> list[int]:
    start, (row, inner) = tensor.data_ptr(), (tensor.stride(n) * tensor.element_size() for n in (0, 1))
    return [start + slot // slots_per_row * row + slot % slots_per_row * inner for slot in slots.tolist()]


def checksum(computer: Any, pages: torch.Tensor, payloads: Any = ()) -> int:
    reads: list[tuple[Any, ...]] = [(-1, pages, 1)]
    for entry, position in enumerate(computer._entry_positions):
        if payloads[position] is not None:
            reads.append((entry, *state_entry_rows(computer._state_types[entry], payloads[position])))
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
