"""Has torch tell a connector that there is one CUDA device, and that the KV cache is on it."""

from collections.abc import Callable
from enum import IntEnum
from functools import wraps
from types import SimpleNamespace
from typing import Any

import torch

from cluster.standins.device.callers import a_connector_asks, tell_connectors
from cluster.standins.device.streams import Stream, current_stream
from cluster.standins.device.tensors import DEVICE, MAKERS, DeviceTensor, PinnedMemory, is_pinned
from cluster.standins.host import this_host
from cluster.standins.patching import assign, nothing, simulate, simulate_around, value_of
from cluster.standins.world import this_thread

CUDA = torch.device("cuda", 0)

_NEW = ("new_empty", "new_zeros")


class CudaError(IntEnum):
    success, already_registered, not_registered = 0, 712, 713


def _names_cuda(device: object) -> bool:
    return isinstance(device, str | torch.device) and str(device).startswith("cuda")


def _make_on_cuda(make: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    if not _names_cuda(keywords.get("device")):
        return make(*arguments, **keywords)
    return make(*arguments, **keywords | {"device": DEVICE})


def _fill_on_cuda(make: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    """`torch.tensor` copies from the host, and blocks as `to` does."""
    if _names_cuda(keywords.get("device")) and not isinstance(arguments[0], DeviceTensor):
        current_stream().synchronize()
    return _make_on_cuda(make, *arguments, **keywords)


def _to_cuda(to: Callable[..., Any], tensor: torch.Tensor, *arguments: Any, **keywords: Any) -> Any:
    """Unless it is `non_blocking`, a copy from the host waits for the stream, even one of block ids."""
    if not _names_cuda(arguments[0] if arguments else keywords.get("device")):
        return to(tensor, *arguments, **keywords)
    keywords.pop("device", None)
    if not (isinstance(tensor, DeviceTensor) or keywords.get("non_blocking") or True in arguments[1:]):
        current_stream().synchronize()
    return to(tensor, DEVICE, *arguments[1:], **keywords)


def _cuda(tensor: torch.Tensor, device: object = None, non_blocking: bool = False) -> torch.Tensor:
    return tensor.to(CUDA, non_blocking=non_blocking)


def register_host_memory(address: int, size: int, flags: int = 0) -> CudaError:
    pinned = this_thread().process.world.shared(PinnedMemory)
    if address in pinned:
        return CudaError.already_registered
    pinned[address] = size
    this_host().register(address, size)
    return CudaError.success


def _unregister_host_memory(address: int) -> CudaError:
    was_pinned = this_thread().process.world.shared(PinnedMemory).pop(address, None)
    return CudaError.success if was_pinned else CudaError.not_registered


def _for_connectors(real: Callable[..., Any], standin: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(real)
    def either(*arguments: Any, **keywords: Any) -> Any:
        return (standin if a_connector_asks() else real)(*arguments, **keywords)

    return either


def install_cuda() -> None:
    """After `install_tensors`, to which it passes `cuda` on as the device that that knows."""
    tell_connectors(DeviceTensor, device=CUDA, is_cuda=True, is_cpu=False, get_device=lambda: 0)
    tell_connectors(Stream, device=CUDA)
    simulate_around(
        {f"torch:{name}": _fill_on_cuda if name.endswith("tensor") else _make_on_cuda for name in MAKERS}
        | {f"torch:Tensor.{name}": _make_on_cuda for name in _NEW}
        | {"torch:Tensor.to": _to_cuda}
    )
    simulate({"torch:Tensor.cuda": _cuda, "torch:Tensor.is_pinned": is_pinned})
    runtime = SimpleNamespace(
        cudaError=CudaError, cudaHostRegister=register_host_memory, cudaHostUnregister=_unregister_host_memory
    )
    standins: dict[str, Callable[..., Any]] = {
        "torch.cuda:is_available": lambda: True,
        "torch.cuda:device_count": lambda: 1,
        "torch.cuda:current_device": lambda: 0,
        "torch.cuda:set_device": nothing,
        "torch.cuda:cudart": lambda: runtime,
        "torch.accelerator:is_available": lambda: True,
        "torch.accelerator:current_accelerator": lambda *_, **__: torch.device("cuda"),
        "torch.accelerator:device_count": lambda: 1,
        "torch.accelerator:set_device_index": nothing,
    }
    assign({name: _for_connectors(value_of(name), standin) for name, standin in standins.items()})
    scopes = ("torch.cuda:device", "torch.accelerator:device_index")  # classes, which must stay classes
    simulate(
        {f"{scope}.{method}": nothing for scope in scopes for method in ("__init__", "__enter__", "__exit__")}
    )
