"""Runs LMCache's own server as a simulated process, with stand-ins for how it reaches a worker's device.

On a GPU the server maps a worker's KV cache and copies with a kernel. Here it maps a mirror of the cache and
runs its CPU kernel on that, and the blocks move between the mirror and the cache as the host's copies.
"""

import argparse
import importlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from types import SimpleNamespace
from typing import Any

from cluster.standins.device.streams import current_stream, synchronize
from cluster.standins.errors import EngineFault
from cluster.standins.host import BatchCopy, Host, this_host
from cluster.standins.patching import (
    assign,
    nothing,
    one_for_each_process,
    simulate,
    simulate_around,
    value_of,
)
from cluster.standins.world import Process, this_thread, wait_until

_EVENTS = "lmcache.v1.platform.base.event_ipc:DefaultEventIPCBackend"
_WRAPPER = "lmcache.v1.platform.devices.cpu.shm:CpuShmTensorWrapper"
_AS_CONTIGUOUS = "lmcache.v1.gpu_connector.kv_format.contiguity:attempt_permute_to_contiguous_view"
_KERNEL = "lmcache.v1.platform.devices.cpu.device_ops:CpuDeviceOps.multi_layer_block_kv_transfer"


@dataclass
class MirroredLayer:
    worker: Host
    cache: Any  # tensors whose first dimension is the block
    mirror: Any


class Exported:
    """What has crossed between the processes of one run. A handle is a place in one of these lists."""

    def __init__(self) -> None:
        self.layers: list[MirroredLayer] = []
        self.events: list[Any] = []


def _exported() -> Exported:
    return this_thread().process.world.shared(Exported)


def _mirror(tensor: Any) -> Any:
    cache = value_of(_AS_CONTIGUOUS)(tensor)
    worker, mirror, layers = (
        this_host(),
        value_of("torch:zeros")(cache.shape, dtype=cache.dtype),
        _exported().layers,
    )
    worker.register(mirror.data_ptr(), mirror.nbytes, keep=mirror)
    layers.append(MirroredLayer(worker, cache, mirror))
    return value_of(_WRAPPER)(mirror, f"/kvrig-{len(layers) - 1}")


def _map(wrapper: Any) -> Any:
    return _exported().layers[int(wrapper.shm_name.removeprefix("/kvrig-"))].mirror


def _transfer(kernel: Callable[..., None], *arguments: Any) -> None:
    _, pointers, _, block_ids, _, direction, *_, skipped = arguments
    by_address = {layer.mirror.data_ptr(): layer for layer in _exported().layers}
    layers = [by_address[address] for address in pointers.tolist()]
    blocks = block_ids.tolist()[skipped:]
    if direction.name == "D2H":
        _copy_blocks(layers, blocks, load=False)
    kernel(*arguments)
    if direction.name == "H2D":
        _copy_blocks(layers, blocks, load=True)


def _copy_blocks(layers: Sequence[MirroredLayer], blocks: Sequence[int], load: bool) -> None:
    cached = [layer.cache[block].data_ptr() for block in blocks for layer in layers]
    mirrored = [layer.mirror[block].data_ptr() for block in blocks for layer in layers]
    sizes = [layer.mirror[0].nbytes for _ in blocks for layer in layers]
    sources, targets = (mirrored, cached) if load else (cached, mirrored)
    worker, started = layers[0].worker, list[BatchCopy]()
    # A copy is one of the worker's commands, so it starts in the worker's turn.
    worker.process.spawn(lambda: started.append(worker.plan_copy(sources, targets, sizes).start()))
    wait_until(lambda: not worker.process.alive or (started and started[0].ok is not None))
    if not (started and started[0].ok):
        raise EngineFault("the copy failed")


def _record_event(_: object, event: Any, stream: object) -> None:
    """The server's copies have ended by the time that it records one."""
    if worker := this_thread().process.attached.get(Host):
        ended = current_stream().mark()
        event.query = lambda: ended() or not worker.process.alive


def _synchronize(*_: object) -> None:
    if Host in this_thread().process.attached:
        synchronize()


def _export_event(_: object, event: Any, device: object) -> bytes:
    _exported().events.append(event)
    return str(len(_exported().events) - 1).encode()


@cache
def _install_lmcache() -> None:
    simulate_around({_KERNEL: _transfer})
    simulate(
        {
            f"{_WRAPPER}.wrap": _mirror,
            f"{_WRAPPER}.to_tensor": _map,
            f"{_EVENTS}.record_event": _record_event,
            f"{_EVENTS}.export_event": _export_event,
            f"{_EVENTS}.import_event": lambda _, handle, device: _exported().events[int(handle)],
            f"{_EVENTS}.wait_event": lambda _, event, stream: wait_until(event.query),
            "lmcache.v1.platform.devices.cpu.stub_cpu_device:StubCPUDevice.synchronize": _synchronize,
            "lmcache.v1.mp_observability.otel_init:register_gauge": nothing,  # it keeps servers alive
        }
    )
    one_for_each_process("lmcache.v1.multiprocess.transport.zmq_impl.mq:ClientPollingLoop.get_instance")
    one_for_each_process("lmcache.v1.periodic_thread:PeriodicThreadRegistry.get_instance")
    # It is a thread in C++, and wakes only the adapters for remote peers.
    idle = SimpleNamespace(create=nothing, shutdown=nothing)
    assign({"lmcache.v1.distributed.storage_manager:PeriodicEventNotifier": idle})


def start_lmcache_server(worker: Process, arguments: Sequence[str]) -> None:
    """`arguments` are those of `lmcache server`. The first worker's start it, and all of them share it."""
    if any(each.name == "lmcache" for each in worker.world.processes):
        return
    _install_lmcache()
    server = importlib.import_module("lmcache.v1.multiprocess.server")
    value_of("lmcache.v1.platform.torch_ops.completion_recorder:drain_recorded_completions")()  # an old run's
    parser = argparse.ArgumentParser("lmcache server")
    server.add_mp_server_args(parser)
    server.add_storage_manager_args(parser)
    server.add_observability_args(parser)
    parsed = parser.parse_args(arguments)
    settings = (
        server.parse_args_to_mp_server_config(parsed),
        server.parse_args_to_config(parsed),
        server.parse_args_to_observability_config(parsed),
    )
    process = worker.world.process("lmcache")
    process.at_exit[server] = value_of("lmcache.v1.platform.torch_ops.mem_alloc:_tensor_registry").clear
    running = process.call(partial(server.run_cache_server, *settings, return_engine=True))
    process.attached[type(running)] = running
