"""Has vLLM's platform tell a connector that it is CUDA's."""

from importlib import import_module
from importlib.util import find_spec
from typing import Any

from vllm.config import DeviceConfig
from vllm.platforms.cpu import CpuPlatform

from cluster.standins.device.callers import tell_connectors
from cluster.standins.device.cuda import CUDA, install_cuda, register_host_memory
from cluster.standins.device.tensors import DEVICE
from cluster.standins.patching import assign

_HOST_MEMORY = "vllm.utils.host_memory"


def install_cuda_platform() -> None:
    install_cuda()
    tell_connectors(DeviceConfig, device=CUDA, device_type="cuda")
    tell_connectors(
        CpuPlatform,
        device_type="cuda",
        device_name="cuda",
        is_cpu=lambda: False,
        is_cuda=lambda: True,
        is_cuda_alike=lambda: True,
        insert_blocks_to_device=_blocks_to_device,
        swap_out_blocks_to_host=_blocks_to_host,
    )
    if hasattr(find_spec(_HOST_MEMORY) and import_module(_HOST_MEMORY), "register_host_range"):
        assign({f"{_HOST_MEMORY}:register_host_range": register_host_memory})  # it would load CUDA's runtime


def _blocks_to_device(host: Any, cache: Any, host_blocks: Any, blocks: Any) -> None:
    cache[blocks] = host[host_blocks].to(DEVICE)


def _blocks_to_host(cache: Any, host: Any, blocks: Any, host_blocks: Any) -> None:
    host[host_blocks] = cache[blocks].cpu()
