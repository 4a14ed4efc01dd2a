"""The list of what kvrig replaces in SGLang. The rest is SGLang's own."""

import errno
from collections import UserDict
from collections.abc import Callable
from functools import cache, partial
from types import SimpleNamespace
from typing import Any, NoReturn

import torch
from sglang.srt import runtime_context
from sglang.srt.arg_groups import arg_utils
from sglang.srt.disaggregation.prefill import PREFILL_INPUT_POLL_INTERVAL_S
from sglang.srt.mem_cache import allocation
from sglang.srt.model_executor import model_runner
from sglang.srt.models.llama import LlamaForCausalLM

from cluster.standins.device.streams import (
    Stream,
    StreamEvent,
    current_stream,
    default_stream,
    synchronize,
    use_stream,
)
from cluster.standins.device.tensors import install_tensors
from cluster.standins.host import this_host
from cluster.standins.patching import assign, nothing, simulate, value_of
from cluster.standins.world import this_thread
from cluster.subjects.sglang.model.batches import output_of, rows_of
from cluster.subjects.sglang.model.draft_kernels import DRAFT_KERNELS
from cluster.subjects.sglang.model.gpu import (
    HostStream,
    create_arena,
    create_buffers,
    create_latents,
    read_back,
    torch_on_a_gpu,
    torch_with_a_gpu,
    validate_latents,
)
from cluster.subjects.sglang.model.kernels import (
    ALLOC_DECODE,
    ALLOC_EXTEND,
    bind_zero_pages,
    checksum,
    copy_pages,
    load_from_host,
    move_pages,
    store_to_host,
    zero_pages,
)
from cluster.subjects.sglang.model.ranks import SharedTable, init_coordinator, init_parallel, of_this_rank
from cluster.subjects.sglang.model.senders import hand_to_pool, take_chunk
from cluster.subjects.sglang.model.server import Server

_CONN = "sglang.srt.disaggregation.common.conn"
RUNNER = "sglang.srt.model_executor.model_runner:ModelRunner"
SCHEDULER = "sglang.srt.managers.scheduler"
_HOST_POOLS = (
    "sglang.srt.mem_cache.pool_host.mha:MHATokenToKVPoolHost",
    "sglang.srt.mem_cache.pool_host.mla:MLATokenToKVPoolHost",
)
_ALLOCATION = "sglang.srt.mem_cache.allocation"
_KERNELS = "sglang.kernels.ops.kvcache"
_EAGLE = "sglang.srt.speculative.eagle_worker_v2:EagleDraftWorker"
_NO_ATTENTION = SimpleNamespace(verify_mask=None, init_forward_metadata=nothing, needs_cpu_seq_lens=True)
_MEMORY_GB = 1024  # so that `max_total_tokens` alone sizes the pool


def _load_model(runner: Any) -> None:
    runner.model, runner.dtype = torch.nn.Identity(), runner.model_config.dtype
    runner.loader, runner.load_config = SimpleNamespace(preloaded_weights_bytes=0), None
    runner.weight_load_mem_usage, runner.prefill_aware_swa = 0, False
    if window := getattr(runner.model_config.hf_config, "sliding_window", None):
        runner.model.get_attention_sliding_window_size = lambda: window - 1  # less the token itself
    runner.sliding_window_size = model_runner.resolve_sliding_window_size(runner.model, runner.model_config)
    if runtime_context.get_schedule().runs_ahead_of_forwards:
        runner.forward_stream = default_stream()
    else:
        runner.forward_stream = HostStream()


def _no_attention(runner: Any) -> None:
    runner.attn_backend = _NO_ATTENTION if runtime_context.get_spec().speculative_algorithm else None
    runner.prefill_attention_backend_str = runner.decode_attention_backend_str = "triton"


def _no_draft_attention(worker: Any) -> None:
    worker.draft_extend_attn_backend = _NO_ATTENTION
    steps = [_NO_ATTENTION] * worker.speculative_num_steps
    worker.draft_attn_backend = SimpleNamespace(attn_backends=steps, init_forward_metadata=nothing)


def _no_draft_graphs(worker: Any) -> None:
    worker.cuda_graph_runner = worker.cuda_graph_runner_for_draft_extend = None


def _no_graphs(runner: Any, **_: object) -> None:
    runner.eager_runner = runner.prefill_cuda_graph_runner = runner.decode_cuda_graph_runner = None


def _server() -> Server:
    server: Server = this_thread().process.attached[Server]
    return server


def _forward(runner: Any, batch: Any, **_: object) -> Any:
    runner._reset_new_request_rows()
    runner.shared_read_done_event = StreamEvent()  # the tables are read at launch
    rank, of_drafter = _server().this_rank(), runner.is_draft_worker
    rows = rows_of(runner, batch, rank.draft_layers if of_drafter else rank.layers)
    _server().forward(rows, of_drafter)
    return model_runner.ModelRunnerOutput(logits_output=output_of(runner, batch, rows), can_run_graph=False)


def _init_streams(real: Any, scheduler: Any, runner: Any) -> None:
    real(scheduler, runner)
    if scheduler.schedule_stream is not scheduler.forward_stream:
        scheduler.schedule_stream = HostStream()


class _PerProcess(UserDict[str, Any]):
    """For a table that SGLang keeps on a class, and so once in each process."""

    def __init__(self, name: str) -> None:
        self._name = name

    @property
    def data(self) -> dict[str, Any]:  # type: ignore[override]
        tables: dict[str, dict[str, Any]] = of_this_rank().setdefault(_PerProcess, {})
        return tables.setdefault(self._name, {})


def _no_program(*_: object, **__: object) -> NoReturn:
    """SGLang asks optional programs about the machine, and does without them."""
    raise FileNotFoundError(errno.ENOENT, "a simulated SGLang starts no process")


HOST_TIER_KERNELS: dict[str, Callable[..., Any]] = {
    "sglang.srt.mem_cache.pool_host.unified:UnifiedPageEnvelopeHostPool._transfer_pages": copy_pages,
    **{f"{pool}.backup_from_device_all_layer": store_to_host for pool in _HOST_POOLS},
    **{f"{pool}.load_to_device_per_layer": load_from_host for pool in _HOST_POOLS},
}

EDGES: dict[str, Callable[..., Any]] = {
    # The model. SGLang asks its class a few things, though none is built.
    "sglang.srt.model_loader.utils:get_model_architecture": lambda _: (LlamaForCausalLM, "LlamaForCausalLM"),
    f"{RUNNER}.load_model": _load_model,
    f"{RUNNER}.init_attention_backends": _no_attention,
    f"{RUNNER}.init_cuda_graphs": _no_graphs,
    f"{RUNNER}.forward": _forward,
    f"{RUNNER}.sample": lambda runner, logits, *_, **__: logits.next_token_logits.argmax(1),
    # The drafter. SGLang would switch its overlap off on a CPU.
    f"{_EAGLE}.init_attention_backend": _no_draft_attention,
    f"{_EAGLE}._capture_cuda_graphs": _no_draft_graphs,
    f"{_EAGLE}.init_lm_head": nothing,
    "sglang.srt.mem_cache.memory_pool:MHATokenToKVPool._init_kv_copy_and_warmup": nothing,  # for trees
    f"{_ALLOCATION}:get_last_loc": lambda *tables: allocation.get_last_loc_torch(*tables),
    "sglang.srt.arg_groups.speculative_hook:_disable_overlap_schedule_for_cpu": nothing,
    # The device.
    "torch.cpu:Stream": Stream,
    "torch.cpu:Event": StreamEvent,
    "torch.cpu:StreamContext": use_stream,
    "torch.cpu:stream": use_stream,
    "torch.cpu:current_stream": current_stream,
    "torch:Tensor.record_stream": nothing,
    "torch.cpu:synchronize": synchronize,
    "sglang.srt.platforms.cpu:CpuDeviceMixin.synchronize": synchronize,
    **HOST_TIER_KERNELS,
    f"{_KERNELS}.copy_pages:copy_pages": move_pages,
    f"{_KERNELS}.zero_pages:zero_pages": zero_pages,
    "sglang.srt.disaggregation.checksum:KvChecksumComputer.compute": checksum,
    "sglang.srt.mem_cache.pool_host.common:_cuda_host_register": lambda buffer, *_: this_host().register(
        buffer.data_ptr(), buffer.nbytes, keep=buffer
    ),
    # How much memory there is.
    "sglang.srt.utils.device:get_available_gpu_memory": lambda *_, **__: _MEMORY_GB,
    "sglang.srt.utils.device:get_cpu_memory_capacity": lambda: _MEMORY_GB << 10,
    "sglang.srt.mem_cache.host_memory:available_host_memory_bytes": lambda **_: _MEMORY_GB << 30,
    "sglang.srt.mem_cache.kv_cache_configurator:KVCacheConfigurator._profile_available_bytes": (
        lambda *_: _MEMORY_GB << 30
    ),
    # The ranks. Several would spin in their collectives, where one alone sleeps.
    "sglang.srt.distributed.parallel_state:in_the_same_node_as": lambda group, **_: [True] * group.size(),
    f"{SCHEDULER}:Scheduler._yield_gil_if_needed": lambda _: _server().sleep(PREFILL_INPUT_POLL_INTERVAL_S),
    # The process.
    "sglang.srt.distributed.bootstrap:init_parallel_runtime": init_parallel,
    f"{SCHEDULER}:create_scheduler_watchdog": nothing,
    f"{SCHEDULER}:create_load_snapshot_writer": nothing,
    f"{SCHEDULER}:SchedulerIpcChannels.create": lambda **_: _server().channels(),
    f"{SCHEDULER}:Scheduler.increment_scheduler_iterations": lambda _: _server().begin_pass(),
    "logging:basicConfig": nothing,
    "time:sleep": lambda seconds: _server().sleep(seconds),
    "os:system": _no_program,
    "subprocess:Popen.__init__": _no_program,
    # Only for speed.
    "sglang.srt.arg_groups.arg_utils:record_fields": cache(arg_utils.record_fields),
    "sglang.srt.mem_cache.kv.alloc.band:Band.prewarm_compaction": nothing,
    "torch:manual_seed": torch.default_generator.manual_seed,
    "requests.utils:get_environ_proxies": lambda *_, **__: {},
    f"{SCHEDULER}_components.gc_controller:GCController._check_heap_growth": nothing,
}

AROUND: dict[str, Callable[..., Any]] = {
    f"{SCHEDULER}:Scheduler.init_streams": _init_streams,
    "sglang.srt.distributed.parallel_state:GroupCoordinator.__init__": init_coordinator,
    "sglang.srt.disaggregation.common.utils:FastQueue.get": take_chunk,
    "concurrent.futures:ThreadPoolExecutor.submit": hand_to_pool,
    "sglang.srt.mem_cache.memory_pool:MHATokenToKVPool._create_buffers_normal": create_buffers,
    "sglang.srt.mem_cache.memory_pool:MLATokenToKVPool._create_buffers": create_latents,
    "sglang.srt.mem_cache.device_pool_info:MLABufferInfo.validate": validate_latents,
    "sglang.srt.mem_cache.kv.memory.arena:KVArena.__init__": create_arena,
    f"{_KERNELS}.zero_pages:bind_zero_pages": bind_zero_pages,
    **{f"torch:Tensor.{name}": read_back for name in ("cpu", "item", "tolist")},
}
"""These still run. Each stand-in gets the real function first."""

ASSIGNED: dict[str, object] = {
    **DRAFT_KERNELS,
    "sglang.srt.disaggregation.decode:torch": torch_with_a_gpu(),
    "sglang.srt.mem_cache.kv.alloc.band:torch": torch_on_a_gpu(),
    "sglang.srt.mem_cache.kv.alloc.chain:alloc_extend_kernel": ALLOC_EXTEND,
    "sglang.srt.mem_cache.kv.alloc.chain:alloc_decode_kernel": ALLOC_DECODE,
    f"{SCHEDULER}_components.shm_tag_exchange:ShmTagExchange": SharedTable,
    f"{_CONN}:CommonKVReceiver._socket_cache": _PerProcess("sockets"),
    f"{_CONN}:CommonKVReceiver._socket_locks": _PerProcess("locks"),
    # Only for speed: the model's config has no aliases, and no attribute that differs by layer.
    "transformers:LlamaConfig.__getattribute__": object.__getattribute__,
}
"""Names that only one module sees changed."""


def install_edges(
    guard: Callable[[Callable[..., Any]], Callable[..., Any]] = lambda standin: standin,
) -> None:
    standins = EDGES | {name: partial(standin, value_of(name)) for name, standin in AROUND.items()}
    install_tensors()
    simulate({name: guard(standin) for name, standin in standins.items()})
    assign(ASSIGNED)
