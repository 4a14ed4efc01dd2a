"""Stand-ins for what SGLang asks of a GPU, beyond the streams and events that every engine shares."""

from collections.abc import Callable, Sequence
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
from msgspec.structs import replace

from cluster.standins.device.streams import Stream, StreamEvent, current_stream, use_stream
from cluster.standins.device.tensors import DeviceTensor


class HostStream(Stream):
    """For a stream that SGLang also puts operations on its slot ids on. On a CPU those run at once, so the
    host must wait wherever the stream waits for a forward pass or an event. Copies of KV run behind it."""

    def launch(self, issue: Callable[[], None]) -> None:
        super().launch(issue)
        self.synchronize()

    def wait_event(self, event: StreamEvent) -> None:
        if not event.has_happened():
            super().wait_event(event)
            self.synchronize()

    def copy(
        self, sources: Sequence[int], targets: Sequence[int], sizes: Sequence[int], may_raise: bool = True
    ) -> None:
        super().copy(sources, targets, sizes, may_raise=False)  # an error on this one ends any engine

    def __setattr__(self, name: str, value: object) -> None:
        if name != "synchronize":  # which SGLang switches off on a CPU
            super().__setattr__(name, value)


def read_back(real: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    """Reading a GPU's tensor waits for the stream. Here slot ids look alike on either side, so all wait."""
    stream = current_stream()
    if isinstance(stream, HostStream) and stream.ended < stream.queued:
        stream.synchronize()
    return real(*arguments, **keywords)


def create_buffers(real: Callable[..., None], pool: Any) -> None:
    real(pool)
    for buffers in pool.k_buffer, pool.v_buffer:
        buffers[:] = [each.as_subclass(DeviceTensor) for each in buffers]


def create_latents(real: Callable[..., None], pool: Any) -> None:
    real(pool)
    pool.kv_buffer[:] = [each.as_subclass(DeviceTensor) for each in pool.kv_buffer]


def validate_latents(real: Callable[..., None], info: Any, **keywords: Any) -> None:
    """It takes the device from a table of pointers, and here only KV is on the device."""
    real(replace(info, device=info.buffers[0].device), **keywords)


def create_arena(real: Callable[..., None], arena: Any, **keywords: Any) -> None:
    """Unified memory's one buffer."""
    real(arena, **keywords)
    arena.raw = arena.raw.as_subclass(DeviceTensor)


def torch_with_a_gpu() -> ModuleType:
    """For the decode queues, which publish a request's pages in another way when they find a GPU."""
    cuda = SimpleNamespace(
        is_available=lambda: True,
        Stream=HostStream,
        Event=StreamEvent,
        stream=use_stream,
        current_stream=current_stream,
    )
    return _torch_with(cuda=cuda)


def torch_on_a_gpu() -> ModuleType:
    """For unified memory's allocator, which waits for the forward pass only if its device is a GPU."""
    return _torch_with(device=lambda _: torch.device("cuda"), tensor=_unpinned)


def _unpinned(*arguments: Any, pin_memory: bool = False, **keywords: Any) -> torch.Tensor:
    return torch.tensor(*arguments, **keywords)


def _torch_with(**names: object) -> ModuleType:
    module = ModuleType("torch")
    vars(module).update(vars(torch) | names)
    return module
