"""vLLM's GPU worker and model runner, on the CPU and with nothing to profile or warm up."""

import vllm.v1.worker.cpu.shm  # noqa: F401, I001 (vLLM's own CPU patches, which must come first)

from typing import Any

import torch
from torch.testing._internal.distributed.fake_pg import FakeStore
from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm.v1.worker.gpu_worker import Worker, init_worker_distributed_environment
from vllm.v1.worker.worker_base import CompilationTimes

from cluster.standins.patching import after


def join_groups(vllm_config: Any, rank: int = 0, local_rank: int = 0) -> None:
    if not torch.distributed.is_initialized():  # in a rank, it is
        torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)
    init_worker_distributed_environment(vllm_config, rank, None, local_rank, "fake")


class TagWorker(Worker):  # type: ignore[misc]
    def init_device(self) -> None:
        self.device = torch.device("cpu")
        join_groups(self.vllm_config, self.rank, self.local_rank)
        self.model_runner = GPUModelRunner(self.vllm_config, self.device)
        if self.model_runner.is_last_pp_rank:  # no other has a sampler
            after(self.model_runner, "prepare_inputs", self._tell_seeds)

    def _tell_seeds(self, batch: Any, *_: Any, **__: Any) -> None:
        states, rows = self.model_runner.sampler.sampling_states, batch.idx_mapping_np[: batch.num_reqs]
        seeds: list[int | None] = []
        if states.temperature.np[rows].any():
            for row in rows.repeat(batch.num_scheduled_tokens[: batch.num_reqs]):
                seeds.append(int(states.seeds.np[row]) if states.temperature.np[row] else None)
        self.model_runner.model.seeds = seeds

    def determine_available_memory(self) -> int:
        return 1 << 40  # `num_gpu_blocks_override` sets the pool's size

    def compile_or_warm_up_model(self) -> Any:
        return CompilationTimes(language_model=0.0, encoder=0.0)
