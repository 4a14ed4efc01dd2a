"""vLLM's GPU worker and model runner, on the CPU and with nothing to profile or warm up."""

import vllm.v1.worker.cpu.shm  # noqa: F401, I001 (vLLM's own CPU patches, which must come first)

import copy
from typing import Any

import torch
from torch.testing._internal.distributed.fake_pg import FakeStore
from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm.v1.worker.gpu_worker import Worker, init_worker_distributed_environment
from vllm.v1.worker.worker_base import CompilationTimes


class TagWorker(Worker):  # type: ignore[misc]
    def init_device(self) -> None:
        self.device = torch.device("cpu")
        if not torch.distributed.is_initialized():  # the tag model sends nothing, even between ranks
            torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)
        alone = copy.copy(self.vllm_config)
        alone.parallel_config = copy.copy(alone.parallel_config)
        alone.parallel_config.tensor_parallel_size = alone.parallel_config.world_size = 1
        init_worker_distributed_environment(alone, 0, None, 0, "fake")
        self.model_runner = GPUModelRunner(self.vllm_config, self.device)

    def determine_available_memory(self) -> int:
        return 1 << 40  # `num_gpu_blocks_override` sets the pool's size

    def compile_or_warm_up_model(self) -> Any:
        return CompilationTimes(language_model=0.0, encoder=0.0)
