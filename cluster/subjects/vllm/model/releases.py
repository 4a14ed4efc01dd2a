"""What differs between the releases of vLLM, as far as the tag model and its worker are concerned."""

from importlib.util import find_spec
from typing import Any
from unittest import mock

import torch
from vllm.v1 import kv_cache_interface as interface
from vllm.v1.core import single_type_kv_cache_manager as managers

from cluster.standins.patching import assign, wrap

_BY_MANAGER = hasattr(interface, "KVCacheLayerConfig")  # from 0.35, a manager says how blocks are kept


def layer_spec(kind: str, window: int, **shape: Any) -> Any:
    """What a layer of that kind asks of the KV cache. `shape` has the fields of `AttentionSpec`."""
    sliding: dict[str, Any] = {"sliding_window": window}
    spec, manager, settings = {
        "full": ("FullAttentionSpec", "FullAttentionManager", {}),
        "window": ("SlidingWindowSpec", "SlidingWindowManager", sliding),
        "private_window": (
            "SlidingWindowMLASpec",
            "SlidingWindowManager",
            sliding | {"bounded_replay": True},
        ),
        "ring": ("CircularBufferSpec", "CircularBufferManager", {}),
    }[kind]
    if _BY_MANAGER:
        policy = getattr(managers, manager).config(**settings)
        return interface.KVCacheLayerConfig(policy, interface.AttentionSpec(**shape))
    if kind == "private_window":  # MLA has no V, and every group's page must be of one size
        shape["head_size"] *= 2
    return getattr(interface, spec)(**shape, **settings)


def planning_module() -> str:
    return next(filter(find_spec, ["vllm.v1.core.kv_cache_planning"]), "vllm.v1.core.kv_cache_utils")


def sharded_state_spec(spec: Any, sections: dict[str, int]) -> Any:
    """From 0.36, a Mamba layer says how its state is shared out among the ranks."""
    from vllm.model_executor.layers.mamba import mamba_mixer2

    sharded = getattr(mamba_mixer2, "create_conv_temporal_state_spec", None)
    return sharded(spec, sections) if sharded else spec


def let_offloading_use_a_cpu() -> None:
    """The offload tier refuses a CPU, though only its copies need a device."""
    if not find_spec("vllm.v1.kv_offload.cpu.platforms"):  # before 0.36
        wrap({"vllm.v1.kv_offload.cpu.spec:CPUOffloadingSpec.get_worker": _worker_as_on_a_gpu})
        return
    from vllm.v1.kv_offload.cpu.platforms.base import DeviceRuntime, RuntimeCapabilities
    from vllm.v1.kv_offload.cpu.platforms.cuda import CudaRuntime

    class Runtime(DeviceRuntime):  # type: ignore[misc]
        capabilities = RuntimeCapabilities(cpu_offload=True, shared_region=True)

        def create_copy_engine(self, **settings: Any) -> Any:
            """For memory that is not pinned, CUDA's engine copies by a batch and not by a kernel."""
            return CudaRuntime().create_copy_engine(**settings | {"host_memory_is_pinned": False})

    assign(
        {"vllm.v1.kv_offload.cpu.platforms.factory:DeviceRuntimeFactory.get_runtime": lambda *_: Runtime()}
    )


def _worker_as_on_a_gpu(_: object, spec: Any, kv_caches: Any) -> Any:
    with mock.patch.object(torch.Tensor, "is_xpu", True):
        spec._worker = spec._worker or spec.create_worker(kv_caches)
    return spec._worker
