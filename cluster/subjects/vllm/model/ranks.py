"""An executor whose ranks are threads, where vLLM's own has a process for each.

Each rank is a whole worker of vLLM's, with its own runner, KV cache, connector and process groups, and vLLM's
own aggregator joins their reports.
"""

import copy
import pickle
import warnings
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from functools import cache, partial
from types import SimpleNamespace
from typing import Any

from vllm.distributed import parallel_state
from vllm.distributed.device_communicators.base_device_communicator import DeviceCommunicatorBase
from vllm.platforms import current_platform
from vllm.v1.executor.uniproc_executor import UniProcExecutor
from vllm.v1.outputs import AsyncModelRunnerOutput
from vllm.v1.serial_utils import run_method
from vllm.v1.worker.worker_base import WorkerWrapperBase

from cluster.standins.device.collectives import in_a_rank, join_ranks
from cluster.standins.patching import find, nothing, wrap
from cluster.standins.world import Process, this_thread, wait_until
from cluster.subjects.vllm.model.edges import PER_WORKER

_STEP_METHODS = ("execute_model", "sample_tokens")


class RankCommunicator(DeviceCommunicatorBase):  # type: ignore[misc]
    """vLLM's plainest, which only calls `torch.distributed`."""

    def __init__(self, cpu_group: Any, **settings: Any) -> None:
        super().__init__(cpu_group, global_ranks=cpu_group.ranks, global_world_size=0, **settings)
        self.all2all_manager = SimpleNamespace(support_fault_tolerance=False)  # the tag model has no experts


@cache
def install_ranks() -> None:
    warnings.filterwarnings("ignore", "The given buffer is not writable")  # as a stage sends its metadata
    queue = "vllm.distributed.device_communicators.shm_broadcast:MessageQueue"
    standins: dict[str, Callable[..., Any]] = {
        "vllm.distributed.parallel_state:_node_count": lambda _: 1,
        "vllm.distributed.parallel_state:in_the_same_node_as": lambda group, **_: [True] * group.size(),
        f"{queue}.create_from_process_group": nothing,  # without it, vLLM broadcasts through torch
        "vllm.platforms:current_platform.get_device_communicator_cls": (
            lambda: f"{__name__}.{RankCommunicator.__name__}"
        ),
    }
    if hasattr(parallel_state, "cpu_all_reduce_"):  # it would wait for the other engines' counts of tokens
        standins["vllm.distributed.parallel_state:cpu_all_reduce_"] = nothing
    wrap({name: in_a_rank(standin) for name, standin in standins.items()})


class RankWorker:
    def __init__(self, vllm_config: Any) -> None:
        self.rank, self._config = this_thread().process.add_rank(), vllm_config
        self.wrapper = WorkerWrapperBase(rpc_rank=self.rank.number)
        self.calls: deque[Callable[[], Any]] = deque()  # the first may be running
        self.reply: Any = None
        self._process: Process | None = None
        for name, kind in parallel_state.__annotations__.items():
            if "GroupCoordinator | None" in str(kind) and name.isupper():
                self.rank.own(parallel_state, name, None)
        for name in "_groups", "_group_name_counter":
            self.rank.own(parallel_state, name, {})
        for name in PER_WORKER:
            self.rank.own(*find(name)[:2], None)

    def call(self, function: Callable[[], Any]) -> None:
        """On Ray one real thread builds the engine and another runs it, and each needs its own."""
        if self._process is not (process := this_thread().process):
            self._process = process
            process.spawn(self._serve, f"Worker_{self.rank.number}").rank = self.rank
        self.calls.append(function)

    def start(self) -> None:
        number, parallel = self.rank.number, self._config.parallel_config
        arguments = {"vllm_config": self._config, "rank": number, "local_rank": number}
        arguments |= {"distributed_init_method": ""}
        arguments |= {"is_driver_worker": not number % parallel.tensor_parallel_size}
        self.wrapper.init_worker(all_kwargs=[arguments] * (number + 1))
        self.wrapper.init_device()
        self.wrapper.load_model()
        current_platform.update_block_size_for_backend(self._config)

    def _serve(self) -> None:
        while True:
            wait_until(lambda: self.calls)
            self.reply = self.calls[0]()
            self.calls.popleft()


class GatheredFuture(Future[Any]):
    """As with vLLM's own executors, asking for the result is what waits for the ranks."""

    def __init__(self, gather: Callable[[], Any]) -> None:
        super().__init__()
        self._gather = gather

    def result(self, timeout: float | None = None) -> Any:
        if not self.done():
            self.set_result(self._gather())
        return super().result()


class RanksInThreads(UniProcExecutor):  # type: ignore[misc]
    supports_pp = True

    def _init_executor(self) -> None:
        install_ranks()
        parallel = self.parallel_config
        count = parallel.world_size
        configs = [self.vllm_config, *[copy.deepcopy(self.vllm_config) for _ in range(1, count)]]
        self.ranks = [RankWorker(config) for config in configs]
        self.driver_worker = self.ranks[0].wrapper
        self._output_rank = count - count // parallel.pipeline_parallel_size  # the last stage's first
        first = parallel.data_parallel_rank * count
        join_ranks([each.rank for each in self.ranks], first, parallel.world_size_across_dp)
        self._on_each([each.start for each in self.ranks])

    def collective_rpc(
        self,
        method: Any,
        timeout: float | None = None,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
        non_block: bool = False,
        single_value: bool = False,
    ) -> Any:
        """Each rank gets its own copy of the arguments, as it would through vLLM's message queue."""
        message = pickle.dumps((args, kwargs or {}))
        replies = self._on_each(
            [partial(run_method, each.wrapper, method, *pickle.loads(message)) for each in self.ranks]
        )

        def gather() -> Any:
            outputs = replies
            if any(isinstance(each, AsyncModelRunnerOutput) for each in replies):
                outputs = self._on_each([partial(_output_of, each) for each in replies])
            if method in _STEP_METHODS and self.kv_output_aggregator:
                outputs = list(map(copy.copy, outputs))  # it writes to one, which may be a constant
                return self.kv_output_aggregator.aggregate(outputs, output_rank=self._output_rank)
            return outputs[self._output_rank] if single_value else outputs

        return GatheredFuture(gather) if non_block else gather()

    def _on_each(self, calls: list[Callable[[], Any]]) -> list[Any]:
        """What a rank raises ends its thread, and with that the engine."""
        for rank, call in zip(self.ranks, calls, strict=True):
            rank.call(call)
        wait_until(lambda: not any(each.calls for each in self.ranks))
        return [each.reply for each in self.ranks]


def _output_of(reply: Any) -> Any:
    return reply.get_output() if isinstance(reply, AsyncModelRunnerOutput) else reply
