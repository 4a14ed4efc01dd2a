"""An executor that runs all of an engine's tensor-parallel ranks in the engine's own thread, in turn.

Each rank is a whole worker of vLLM's, with its own runner, KV cache and connector, and vLLM's own aggregator
joins their reports. The tag model sums nothing between ranks, so the group only has to say who is who.
"""

import copy
import pickle
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any

from vllm.distributed import parallel_state
from vllm.distributed.kv_transfer import kv_transfer_state
from vllm.platforms import current_platform
from vllm.v1.executor.uniproc_executor import UniProcExecutor
from vllm.v1.outputs import AsyncModelRunnerOutput
from vllm.v1.serial_utils import run_method
from vllm.v1.worker.worker_base import WorkerWrapperBase

_STEP_METHODS = ("execute_model", "sample_tokens")


class RankProcess:
    """What would be a process: a worker, and its own values of two of vLLM's globals."""

    def __init__(self, vllm_config: Any, rank: int) -> None:
        self.wrapper = WorkerWrapperBase(rpc_rank=rank)
        self._config, self._rank = vllm_config, rank
        self._connector = None

    def start(self) -> None:
        arguments = {"vllm_config": self._config, "rank": self._rank, "local_rank": self._rank}
        arguments |= {"distributed_init_method": "", "is_driver_worker": not self._rank}
        self.wrapper.init_worker(all_kwargs=[arguments] * (self._rank + 1))
        self.wrapper.init_device()
        self.call("load_model", (), {})
        current_platform.update_block_size_for_backend(self._config)

    def call(self, method: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        kv_transfer_state._KV_CONNECTOR_AGENT = self._connector
        try:
            if method in _STEP_METHODS:  # they may block while other engines run, and never ask for the group
                return run_method(self.wrapper, method, arguments, keywords)
            with self._in_its_group():
                return run_method(self.wrapper, method, arguments, keywords)
        finally:
            self._connector = kv_transfer_state._KV_CONNECTOR_AGENT

    @contextmanager
    def _in_its_group(self) -> Iterator[None]:
        alone = parallel_state._TP
        group = parallel_state._TP = copy.copy(alone)
        group.world_size, group.rank_in_group = self._config.parallel_config.tensor_parallel_size, self._rank
        group.broadcast_object = lambda value, src: value  # only the engine's id, which all have already
        try:
            yield
        finally:
            parallel_state._TP = alone


class GatheredFuture(Future[Any]):
    """As with vLLM's own executors, asking for the result is what waits for the ranks."""

    def __init__(self, gather: Callable[[], Any]) -> None:
        super().__init__()
        self._gather = gather

    def result(self, timeout: float | None = None) -> Any:
        if not self.done():
            self.set_result(self._gather())
        return super().result()


class RanksInOneThread(UniProcExecutor):  # type: ignore[misc]
    def _init_executor(self) -> None:
        count = self.parallel_config.tensor_parallel_size
        configs = [self.vllm_config, *[copy.deepcopy(self.vllm_config) for _ in range(1, count)]]
        self.ranks = [RankProcess(config, rank) for rank, config in enumerate(configs)]
        self.driver_worker = self.ranks[0].wrapper
        for rank in self.ranks:
            rank.start()

    def collective_rpc(
        self,
        method: Any,
        timeout: float | None = None,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
        non_block: bool = False,
        single_value: bool = False,
    ) -> Any:
        """Rank 0 goes last, since its pass launches the step for all. The others get their own copy of the
        arguments, as they would through vLLM's message queue."""
        message = pickle.dumps((args, kwargs or {}))
        replies = [rank.call(method, *pickle.loads(message)) for rank in self.ranks[:0:-1]]
        replies.append(self.ranks[0].call(method, args, kwargs or {}))

        def gather() -> Any:
            outputs = [
                each.get_output() if isinstance(each, AsyncModelRunnerOutput) else each
                for each in replies[::-1]
            ]
            if method in _STEP_METHODS and self.kv_output_aggregator:
                return self.kv_output_aggregator.aggregate(outputs, output_rank=0)
            return outputs[0] if single_value else outputs

        return GatheredFuture(gather) if non_block else gather()
