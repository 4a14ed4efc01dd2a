"""The one list of what kvrig replaces in vLLM and torch. All the rest of the engine is vLLM's own.

Nothing here is a plug-in: it takes effect only in a process in which kvrig builds an engine.
"""

import ctypes
import os
import uuid
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

import torch
from vllm import ModelRegistry

from cluster.standins.device.streams import (
    Stream,
    StreamEvent,
    current_stream,
    default_stream,
    set_stream,
    stream_by_handle,
    synchronize,
    use_stream,
)
from cluster.standins.device.tensors import DeviceTensor, install_tensors
from cluster.standins.errors import SimulatorError
from cluster.standins.patching import assign, find, nothing, simulate, value_of, wrap
from cluster.standins.world import Process, current, this_thread
from cluster.subjects.vllm.model.platform import install_cuda_platform
from cluster.subjects.vllm.model.releases import let_offloading_use_a_cpu, planning_module
from cluster.subjects.vllm.model.tag_model import TagBackend, TagModel

PER_WORKER = (
    "vllm.distributed.kv_transfer.kv_transfer_state:_KV_CONNECTOR_AGENT",
    "vllm.forward_context:_forward_context",
    "vllm.config.vllm:_current_vllm_config",
)
"""Globals of which each simulated worker has its own."""

_THIS_PROGRAM = uuid.uuid4().hex[:8]  # containers can share /dev/shm, and have the same process ids
_PLATFORM = "vllm.platforms.cpu:CpuPlatform"


@cache
def install_tag_model() -> None:
    """On every runtime."""
    if not value_of("vllm.triton_utils:HAS_TRITON") or os.environ.get("TRITON_INTERPRET") != "1":
        raise SimulatorError("vLLM's worker needs the `triton` package, and vLLM not yet imported without it")
    backend = f"{TagBackend.__module__}.{TagBackend.__name__}"
    assign(
        {
            # On a CPU it would turn asynchronous scheduling off and move the worker to another process.
            f"{_PLATFORM}.check_and_update_config": staticmethod(nothing),
            f"{_PLATFORM}.get_attn_backend_cls": staticmethod(lambda *_, **__: backend),
            # NIXL's worker would pin the whole process to one core.
            f"{_PLATFORM}.discover_numa_topology": staticmethod(list),
            # It wants room for the longest context that the model allows. kvrig checks each request instead.
            f"{planning_module()}:_check_enough_kv_cache_memory": nothing,
            # Both assume that the engine has the process to itself, and for good.
            "vllm.v1.engine.core:freeze_gc_heap": nothing,
            "vllm.v1.engine.core:enable_envs_cache": nothing,
        }
    )
    # One rank needs no Gloo, whose every group opens a socket and starts threads that never rest.
    wrap({"torch.distributed:new_group": lambda new_group, ranks, **_: new_group(ranks, backend="fake")})
    ModelRegistry.register_model("TagModel", TagModel)


@cache
def install_device() -> None:
    """On the stand-ins: streams, events and batched copies."""
    install_tag_model()
    let_offloading_use_a_cpu()
    assign(
        {
            **dict.fromkeys(["torch:Stream", "torch.cuda:Stream", "torch.cpu:Stream"], Stream),
            **dict.fromkeys(["torch:Event", "torch.cuda:Event"], StreamEvent),
            **dict.fromkeys(["torch.cuda:stream", "torch.cpu:stream"], use_stream),
            **dict.fromkeys(["torch.cuda:set_stream", "torch.accelerator:set_stream"], set_stream),
            **{f"torch.{each}:current_stream": current_stream for each in ("cuda", "cpu", "accelerator")},
            **dict.fromkeys(["torch.cuda:synchronize", "torch.accelerator:synchronize"], synchronize),
            "torch.cuda:default_stream": default_stream,
            "torch.accelerator:current_device_index": _device_index,
            "vllm._custom_ops:swap_blocks_batch": _copy_batch,
            "vllm.v1.simple_kv_offload.cuda_mem_ops:_batch_memcpy": (_driver_copy_batch, 1),
        }
    )
    wrap({"vllm.v1.worker.gpu.model_runner:copy_kv_cache_blocks_inplace": _in_stream_order})
    wrap({"vllm.v1.kv_offload.cpu.shared_offload_region:SharedOffloadRegion.__init__": _named_by_process})
    # These two would be most of the cost of building an engine.
    simulate({"gc:collect": lambda *_: 0, "importlib.metadata:entry_points": cache(metadata.entry_points)})


@cache
def install_torch_operations() -> None:
    """So that those on the KV cache are asynchronous, and a connector finds it on CUDA."""
    install_tensors()
    install_cuda_platform()
    wrap({"vllm.v1.worker.gpu.attn_utils:allocate_kv_cache": _as_device_tensors})
    wrap({"vllm.v1.worker.gpu.model_runner:GPUModelRunner.initialize_kv_cache": _with_all_its_caches})


def set_up_process(
    process: Process, env: Mapping[str, str], steps: Sequence[Callable[[Process], None]]
) -> None:
    """Before its engine is built. `steps` are what its connectors need."""
    for name in PER_WORKER:
        process.own(*find(name)[:2], None)
    for key, value in env.items():
        process.own(os.environ, key, value)
    for step in steps:
        step(process)


def start_beside(process: Process, leader: str) -> None:
    """A step for a data-parallel rank, which may register with rank 0 as it starts."""
    process.leader = leader


def _device_index() -> int:
    """vLLM 0.31 takes it for the rank, to find its part of an offload tier that the ranks share."""
    thread = current()
    return thread.rank.number if thread is not None and thread.rank else 0


def _as_device_tensors(real: Any, /, *arguments: Any, **keywords: Any) -> Any:
    return {name: tensor.as_subclass(DeviceTensor) for name, tensor in real(*arguments, **keywords).items()}


def _with_all_its_caches(initialize: Any, runner: Any, *arguments: Any, **keywords: Any) -> None:
    """For copy-on-write the runner keeps the caches on its own device, and these say they are on another."""
    initialize(runner, *arguments, **keywords)
    by_layer = getattr(runner, "kv_caches_by_layer", {})  # from 0.34
    runner.kv_caches = runner.kv_caches or list(by_layer.values())


def _named_by_process(init: Any, region: Any, engine_id: str, *arguments: Any, **keywords: Any) -> None:
    """Its file in /dev/shm is named after the engine, and every scenario's engines have the same names. With
    tiers, vLLM deletes it only as it shuts down, and the next engine of that name would take it up."""
    name = f"{os.getpid()}_{_THIS_PROGRAM}_{engine_id}"

    def close() -> None:
        Path(f"/dev/shm/vllm_offload_{name}.mmap").unlink(missing_ok=True)
        if (descriptor := vars(region).get("fd")) is not None:
            os.close(descriptor)
            region.fd = None

    this_thread().process.at_exit[close] = close
    init(region, name, *arguments, **keywords)


def _in_stream_order(operation: Any, *arguments: Any) -> None:
    """It goes through views of the raw storage, so it runs at once."""
    current_stream().synchronize()
    with torch._C.DisableTorchFunctionSubclass():
        operation(*arguments)


def _copy_batch(sources: Any, targets: Any, sizes: Any, **_: Any) -> None:
    current_stream().copy(sources.tolist(), targets.tolist(), sizes.tolist())


def _driver_copy_batch(targets: int, sources: int, sizes: int, count: int, *rest: Any) -> int:
    """CUDA's `cuMemcpyBatchAsync`, whose last argument is the stream."""
    array = (ctypes.c_uint64 * count).from_address
    stream_by_handle(rest[-1]).copy(list(array(sources)), list(array(targets)), list(array(sizes)))
    return 0
