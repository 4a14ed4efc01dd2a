"""vLLM's `OffloadingConnector`, whose tier is in host memory."""

from typing import ClassVar

from cluster.protocol.config import Config
from cluster.subjects.groups import has_kind
from cluster.subjects.not_drawn import FILES, HARDWARE, OWN_CODE
from cluster.subjects.vllm.connectors.drawing import TIER_BLOCKS, Drawn, Options
from cluster.subjects.vllm.connectors.harness import (
    Harness,
    Settings,
)
from cluster.subjects.vllm.real_model import offload_bytes


class Offloading(Harness):
    serves = ("OffloadingConnector",)
    stores_whole_blocks = True
    copies_in_a_thread = False
    pending_tables = ("_draining_req_ids",)  # they wait for room until their blocks are reused
    needs_gpu = True
    options: ClassVar[Options] = {
        "cpu_bytes_to_use": Drawn(
            lambda config: [offload_bytes(config, blocks) for blocks in TIER_BLOCKS], 1
        ),
        "store_trigger": Drawn(
            ("on_preemption",), 0.1, 36, lambda config, _: not has_kind(config, "recurrent")
        ),
        "offload_prompt_only": Drawn((False,), 0.5, suits=lambda _, drawn: "store_trigger" not in drawn),
        "sync_load_budget_bytes": Drawn((1 << 40,), 0.25),
        "blocks_per_chunk": Drawn((2,), 0.2),
        "block_size": Drawn(
            lambda config: [3 * config.engine.block_size],
            0.05,
            suits=lambda config, drawn: not ("blocks_per_chunk" in drawn or has_kind(config, "recurrent")),
        ),
        "eviction_policy": Drawn(("arc",), 0.2),
        "store_threshold": Drawn((2,), 0.1),
        "max_tracker_size": Drawn((4,), 0.5, suits=lambda _, drawn: "store_threshold" in drawn),
        "access_mode": Drawn(("read", "write"), 0.04),
        "canonical_layout": "the tier in host memory refuses it",
        "async_init": Drawn((True,), 0.1),
        "async_init_pin_pace": HARDWARE,
        "self_describing_kv_events": "kvrig does not turn KV events on",
        "spec_name": FILES,
        **dict.fromkeys(["cache_policy_module_path", "spec_module_path"], OWN_CODE),
    }

    def suits_mamba(self, config: Config) -> bool:
        return config.engine.prefix_cache  # or vLLM refuses

    def survives_stream_errors(self, settings: Settings, release: int) -> bool:
        """It stops on purpose if a synchronous load fails."""
        return release >= 34 and not settings.get("kv_connector_extra_config", {}).get(
            "sync_load_budget_bytes"
        )
