"""vLLM's `SimpleCPUOffloadConnector`."""

from typing import ClassVar

from cluster.protocol.config import Config
from cluster.subjects.groups import has_kind
from cluster.subjects.not_drawn import FILES, HARDWARE
from cluster.subjects.vllm.connectors.drawing import TIER_BLOCKS, Drawn, Options
from cluster.subjects.vllm.connectors.harness import (
    Harness,
    Settings,
)
from cluster.subjects.vllm.real_model import block_bytes


def _tier_sizes(config: Config) -> list[int]:
    return [blocks * block_bytes(config) for blocks in TIER_BLOCKS]


class SimpleOffload(Harness):
    serves = ("SimpleCPUOffloadConnector",)
    stores_whole_blocks = True
    needs_gpu = True
    options: ClassVar[Options] = {
        "cpu_bytes_to_use": Drawn(_tier_sizes, 1),
        "cpu_bytes_to_use_per_rank": Drawn(_tier_sizes, 0.1),
        "num_cpu_blocks": Drawn((min(TIER_BLOCKS),), 0.1),
        "lazy_offload": Drawn((True,), 0.35),
        "canonical_kv": Drawn((True,), since=36),
        "cpu_hugepage_block_size": HARDWARE,
        **dict.fromkeys(
            ["kv_offload_backend", "disk_path", "disk_capacity_bytes", "disk_buffer_slots", "use_page_cache"],
            FILES,
        ),
    }

    def suits_groups(self, config: Config, settings: Settings) -> bool:
        return has_kind(config, "full")
