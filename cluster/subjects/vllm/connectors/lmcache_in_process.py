"""LMCache's connector that keeps its store in the worker's own process."""

from collections.abc import Iterator
from importlib.util import find_spec
from typing import ClassVar
from unittest import mock

from cluster.standins.libraries.lmcache_kernels import LMCacheKernels
from cluster.standins.patching import find, value_of
from cluster.standins.world import Process
from cluster.subjects.limits import Limit
from cluster.subjects.vllm.connectors.drawing import Drawn, Options
from cluster.subjects.vllm.connectors.harness import ShippedHarness, extra_config
from cluster.subjects.vllm.connectors.lmcache import CHUNK_BLOCKS, installed_version, quiet_lmcache
from cluster.subjects.vllm.harness import Settings, SimulatedWorker
from cluster.subjects.vllm.model.shape import page_bytes

_IN_PROCESS = "lmcache.inprocess"
_STORE_BLOCKS = 256


class LMCacheInProcess(ShippedHarness):
    serves = ("LMCacheConnectorV1Dynamic", "LMCacheConnectorV1")
    needs_gpu = True
    copies_in_a_thread = False
    share = 0
    packages: ClassVar = {"lmcache": "lmcache"}
    options: ClassVar[Options] = {
        "lmcache.save_decode_cache": Drawn((True,), 0.35),
        "lmcache.save_unfull_chunk": Drawn((True,), 0.35),
        "lmcache.cache_policy": Drawn(("FIFO", "LFU", "MRU"), 0.25),
        "lmcache.max_local_cpu_size": Drawn(
            lambda config: [_gigabytes(blocks, config.engine.block_size) for blocks in (16, 64)], 0.35
        ),
    }

    def why_unavailable(self, release: int) -> str:
        if not (installed_version().startswith("0.5.7") and find_spec("aiofile")):
            return "it needs `pip install lmcache==0.5.7.post1 aiofile`, and vLLM 0.33 or older"
        return f"LMCache 0.5.7 needs vLLM 0.33 or older, and this is 0.{release}" if release > 33 else ""

    def asks_for_cuda(self, settings: Settings) -> bool:
        return True

    def limits(self, settings: Settings) -> Iterator[Limit]:
        yield Limit(
            "vllm.kv_transfer_config: LMCache 0.5.7 lacks the module that vLLM's LMCacheConnectorV1 "
            "imports; name LMCacheConnectorV1Dynamic, with `kv_connector_module_path: "
            "lmcache.integration.vllm.lmcache_connector_v1`",
            lambda _: settings["kv_connector"] == "LMCacheConnectorV1",
        )

    def simulate(self, settings: Settings, worker: SimulatedWorker) -> None:
        """By default a chunk is 256 tokens and the store 5 GB, which no scenario would fill."""
        extra = extra_config(settings)
        extra.setdefault("lmcache.chunk_size", CHUNK_BLOCKS * worker.block_size)
        extra.setdefault("lmcache.max_local_cpu_size", _gigabytes(_STORE_BLOCKS, worker.block_size))
        if extra.get("lmcache.local_disk"):
            extra["lmcache.local_disk"] = f"{worker.folder}/lmcache-{worker.name}"
        worker.steps.append(own_lmcache_engine)


def _gigabytes(blocks: int, block_size: int) -> float:
    """LMCache gives each chunk a whole number of 4 KB pages."""
    return blocks * max(page_bytes(block_size), 4096 // CHUNK_BLOCKS) / (1 << 30)


def own_lmcache_engine(process: Process) -> None:
    """LMCache keeps its engine in globals, and chose the CPU as it was imported."""
    quiet_lmcache()
    builder, kernels = (
        f"{_IN_PROCESS}.v1.cache_engine:LMCacheEngineBuilder",
        f"{_IN_PROCESS}.v1.gpu_connector",
    )
    own: dict[str, object] = {
        **{f"{builder}.{name}": {} for name in ("_instances", "_cfgs", "_metadatas", "_stat_loggers")},
        f"{_IN_PROCESS}.integration.vllm.utils:_config_instance": None,
        f"{_IN_PROCESS}.observability:LMCStatsMonitor._instance": None,
        f"{_IN_PROCESS}.observability:PrometheusLogger.GetOrCreate": mock.Mock(),  # it keeps engines alive
        f"{_IN_PROCESS}.v1.token_database:NONE_HASH": 0,
        "lmcache.v1.periodic_thread:PeriodicThreadRegistry._instance": None,
        "lmcache.v1.platform.torch_ops.mem_alloc:_tensor_registry": {},
        f"{kernels}:torch_device_type": "cuda",
        f"{kernels}.gpu_connectors:device_ops": LMCacheKernels(),
    }
    process.own(value_of("vllm.v1.core:kv_cache_utils"), "NONE_HASH", b"")  # LMCache sets it anew
    for name, value in own.items():
        process.own(*find(name)[:2], value)
