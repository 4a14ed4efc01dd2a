"""vLLM's `SimpleCPUOffloadConnector`."""

from random import Random
from typing import Any

from cluster.protocol.config import Config
from cluster.subjects.groups import has_kind
from cluster.subjects.vllm.connectors.harness import (
    TIER_BLOCKS,
    Harness,
    some_of,
)
from cluster.subjects.vllm.model.shape import page_bytes


class SimpleOffload(Harness):
    serves = ("SimpleCPUOffloadConnector",)
    stores_whole_blocks = True
    needs_gpu = True
    needed_options = ("cpu_bytes_to_use",)

    def draw(self, config: Config, rng: Random) -> dict[str, Any] | None:
        if not has_kind(config, "full"):
            return None
        size = rng.choice(TIER_BLOCKS) * page_bytes(config.engine.block_size)
        return {"cpu_bytes_to_use": size} | some_of(rng, lazy_offload=True)
