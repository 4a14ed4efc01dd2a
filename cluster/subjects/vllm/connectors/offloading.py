"""vLLM's `OffloadingConnector`, whose tier is in host memory."""

from random import Random
from typing import Any

from cluster.protocol.config import Config
from cluster.subjects.vllm.connectors.harness import (
    TIER_BLOCKS,
    Harness,
)
from cluster.subjects.vllm.model.shape import offload_bytes


class Offloading(Harness):
    serves = ("OffloadingConnector",)
    stores_whole_blocks = True
    copies_in_a_thread = False
    pending_tables = ("_draining_req_ids",)  # they wait for room until their blocks are reused
    needs_gpu = True
    needed_options = ("cpu_bytes_to_use",)

    def draw(self, config: Config, rng: Random) -> dict[str, Any]:
        size = offload_bytes(rng.choice(TIER_BLOCKS), config.engine.block_size)
        options = [
            (0.5, "offload_prompt_only", False),
            (0.25, "sync_load_budget_bytes", 1 << 40),
            (0.2, "blocks_per_chunk", 2),
            (0.2, "eviction_policy", "arc"),
        ]
        return {"cpu_bytes_to_use": size} | {
            key: value for share, key, value in options if rng.random() < share
        }

    def suits_mamba(self, config: Config) -> bool:
        return config.engine.prefix_cache  # or vLLM refuses
