"""vLLM's `SimpleCPUOffloadConnector`."""

from typing import ClassVar

from cluster.protocol.config import Config
from cluster.subjects.groups import has_kind
from cluster.subjects.not_drawn import FOLDER, HARDWARE
from cluster.subjects.vllm.connectors.drawing import TIER_BLOCKS, Drawn, Options
from cluster.subjects.vllm.connectors.harness import ShippedHarness, extra_config
from cluster.subjects.vllm.harness import Settings, SimulatedWorker
from cluster.subjects.vllm.model.shape import page_bytes
from cluster.subjects.vllm.real_model import block_bytes


def _tier_sizes(config: Config) -> list[int]:
    return [blocks * block_bytes(config) for blocks in TIER_BLOCKS]


def _on_disk(extra: Settings) -> bool:
    return extra.get("kv_offload_backend") == "disk"


class SimpleOffload(ShippedHarness):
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
        "kv_offload_backend": Drawn(("disk",), 0.1),
        "disk_capacity_bytes": Drawn(_tier_sizes, 1, suits=lambda _, drawn: _on_disk(drawn)),
        "disk_buffer_slots": Drawn((1,), 0.3, suits=lambda _, drawn: _on_disk(drawn)),
        "disk_path": FOLDER,
        "use_page_cache": "it is always on, since `O_DIRECT` takes no block as small as the tag model's",
    }

    def suits_groups(self, config: Config, settings: Settings) -> bool:
        return has_kind(config, "full")

    def asks_for_cuda(self, settings: Settings) -> bool:
        return _on_disk(settings.get("kv_connector_extra_config", {}))

    def simulate(self, settings: Settings, worker: SimulatedWorker) -> None:
        if _on_disk(extra := extra_config(settings)):
            extra.update(disk_path=f"{worker.folder}/{worker.name}.kv", use_page_cache=True)
            extra.setdefault("disk_capacity_bytes", max(TIER_BLOCKS) * page_bytes(worker.block_size))
