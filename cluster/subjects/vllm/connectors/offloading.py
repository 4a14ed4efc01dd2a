"""vLLM's `OffloadingConnector`, whose store is host memory, files, or the first above the second."""

from collections.abc import Callable
from random import Random
from typing import Any, ClassVar

from cluster.protocol.config import Config
from cluster.standins.libraries.cufile import use_cufile
from cluster.subjects.groups import has_kind
from cluster.subjects.not_drawn import FOLDER, HARDWARE, OWN_CODE, TIMEOUT
from cluster.subjects.vllm.connectors.drawing import TIER_BLOCKS, Drawn, Options, draw_options
from cluster.subjects.vllm.connectors.harness import ShippedHarness, extra_config
from cluster.subjects.vllm.harness import Settings, SimulatedWorker
from cluster.subjects.vllm.real_model import offload_bytes

_CPU, _TIERING, _FILES = "CPUOffloadingSpec", "TieringOffloadingSpec", "FSOffloadingSpec"
_FILES_SINCE = 35
_SPEC_SHARES = {_CPU: 7, _TIERING: 2, _FILES: 1}
_FILE_TIER = {"type": "fs", "n_read_threads": 2, "n_write_threads": 2}


def _with_spec(*names: str) -> Callable[[Config, dict[str, Any]], bool]:
    """vLLM refuses a key of another spec's."""
    return lambda _, drawn: drawn.get("spec_name", _CPU) in names


_in_host_memory = _with_spec(_CPU, _TIERING)


class Offloading(ShippedHarness):
    serves = ("OffloadingConnector",)
    stores_whole_blocks = True
    copies_in_a_thread = False
    pending_tables = ("_draining_req_ids",)  # they wait for room until their blocks are reused
    needs_gpu = True
    options: ClassVar[Options] = {
        "cpu_bytes_to_use": Drawn(
            lambda config: [offload_bytes(config, blocks) for blocks in TIER_BLOCKS],
            1,
            suits=_in_host_memory,
        ),
        "store_trigger": Drawn(
            ("on_preemption",),
            0.1,
            36,
            lambda config, drawn: _with_spec(_CPU)(config, drawn) and not has_kind(config, "recurrent"),
        ),
        "offload_prompt_only": Drawn((False,), 0.5, suits=lambda _, drawn: "store_trigger" not in drawn),
        # A read of a file can fail, and vLLM stops on purpose if a synchronous load does.
        "sync_load_budget_bytes": Drawn((1 << 40,), 0.25, suits=_in_host_memory),
        "blocks_per_chunk": Drawn((2, 2, 4), 0.2),
        "block_size": Drawn(
            lambda config: [3 * config.engine.block_size],
            0.05,
            suits=lambda config, drawn: not ("blocks_per_chunk" in drawn or has_kind(config, "recurrent")),
        ),
        "eviction_policy": Drawn(("arc",), 0.2, suits=_in_host_memory),
        "store_threshold": Drawn((2,), 0.1, suits=_with_spec(_CPU)),
        "max_tracker_size": Drawn((4,), 0.5, suits=lambda _, drawn: "store_threshold" in drawn),
        "access_mode": Drawn(("read", "write"), 0.04),
        "canonical_layout": "the tier in host memory refuses it",
        "async_init": Drawn((True,), 0.1, suits=_in_host_memory),
        "async_init_pin_pace": HARDWARE,
        "self_describing_kv_events": Drawn((True,), 0.5, 36, _with_spec(_CPU)),
        "spec_name": "it makes another store, so it is drawn only along with the connector",
        "secondary_tiers": "a drawn tiering store gets one tier of files",
        "backpressure": "it sheds stores by how long the disk takes, and files take no simulated time",
        "tier_poll_interval_s": TIMEOUT,
        "root_dir": FOLDER,
        "fs_index_size": Drawn((4,), 0.3, _FILES_SINCE, _with_spec(_FILES)),
        "gds_max_io_threads": Drawn((1, 4), 0.8, _FILES_SINCE, _with_spec(_FILES)),
        **dict.fromkeys(
            ["cache_policy_module_path", "fs_backend", "fs_backend_module_path", "spec_module_path"], OWN_CODE
        ),
    }

    def draw(self, config: Config, release: int, rng: Random) -> dict[str, Any]:
        (spec,) = rng.choices(list(_SPEC_SHARES), list(_SPEC_SHARES.values()))
        given: dict[str, Any] = {}
        if spec == _TIERING:
            given = {"spec_name": spec, "secondary_tiers": [dict(_FILE_TIER)]}
        elif spec == _FILES and release >= _FILES_SINCE:
            given = {"spec_name": spec}
        return draw_options(self.options, config, release, rng, given)

    def why_unavailable_with(self, settings: Settings, release: int) -> str:
        too_old = self.asks_for_cuda(settings) and release < _FILES_SINCE
        return f"{_FILES} needs vLLM 0.{_FILES_SINCE}" if too_old else ""

    def asks_for_cuda(self, settings: Settings) -> bool:
        return bool(settings.get("kv_connector_extra_config", {}).get("spec_name") == _FILES)

    def simulate(self, settings: Settings, worker: SimulatedWorker) -> None:
        """The workers share the files, as they would on a network's file system."""
        extra = extra_config(settings)
        if extra.get("spec_name") == _FILES:
            extra["root_dir"] = worker.folder
            worker.steps.append(use_cufile)
        for number, tier in enumerate(extra.get("secondary_tiers", ())):
            if isinstance(tier, dict) and tier.get("type") == "fs":
                tier["root_dir"] = f"{worker.folder}/tier-{number}"

    def suits_mamba(self, config: Config) -> bool:
        return config.engine.prefix_cache  # or vLLM refuses

    def survives_stream_errors(self, settings: Settings, release: int) -> bool:
        """It stops on purpose if a synchronous load fails. With files alone it copies on no stream."""
        synchronous = settings.get("kv_connector_extra_config", {}).get("sync_load_budget_bytes")
        return release >= 34 and not (synchronous or self.asks_for_cuda(settings))
