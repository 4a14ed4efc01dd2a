"""LMCache's multi-process connector, and its server, which all the workers share."""

import os
import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from typing import Any, ClassVar

from cluster.protocol.config import Config
from cluster.protocol.layout import Layout
from cluster.standins.libraries.lmcache import start_lmcache_server
from cluster.standins.net.tcp import HOST
from cluster.standins.patching import find, wrap
from cluster.standins.world import Process
from cluster.subjects.groups import groups_of
from cluster.subjects.limits import Limit
from cluster.subjects.not_drawn import ADDRESS
from cluster.subjects.vllm.connectors.drawing import Drawn, Options
from cluster.subjects.vllm.connectors.harness import Sabotage, ShippedHarness, extra_config
from cluster.subjects.vllm.connectors.servers import free_port, running
from cluster.subjects.vllm.harness import Settings, SimulatedWorker

_SERVER_ARGUMENTS = "lmcache.mp.autostart.server_args"  # LMCache's own key for them
_CONNECTOR = "lmcache.integration.vllm.lmcache_mp_connector"
_QUIET = {"LMCACHE_TRACK_USAGE": "false", "DO_NOT_TRACK": "1", "LMCACHE_DISABLE_BANNER": "1"}
_SIMULATED_PORT = 5555
CHUNK_BLOCKS = 2


class LMCache(ShippedHarness):
    serves = ("LMCacheMPConnector",)
    stores_whole_blocks = True
    can_fail = True
    packages: ClassVar = {"lmcache": "lmcache"}
    options: ClassVar[Options] = {
        "lmcache.mp.save_decode_cache": Drawn((True,), 0.35),
        "lmcache.mp.eager_prefetch": Drawn((True,), 0.35),
        "lmcache.mp.lazy_offload": Drawn((True,), 0.35, suits=lambda config, _: config.engine.prefix_cache),
        "lmcache.mp.transfer_intermediate_tensors": "the tag model has no such tensors",
        **dict.fromkeys(["lmcache.mp.host", "lmcache.mp.port", "lmcache.mp.server_urls"], ADDRESS),
    }

    def why_unavailable(self, release: int) -> str:
        if not (theirs := installed_version()):
            return "it needs `pip install lmcache`"
        too_old = theirs.startswith("0.5.7") and release > 33
        return f"LMCache {theirs} needs vLLM 0.33 or older, and this is 0.{release}" if too_old else ""

    def limits(self, settings: Settings) -> Iterator[Limit]:
        """The server would refuse this in silence, and the worker would time out."""

        def splits_a_block(config: Config) -> bool:
            size = config.engine.block_size
            return any(each.window < CHUNK_BLOCKS * size and each.window % size for each in groups_of(config))

        yield Limit(
            "groups: in LMCache, a window that is shorter than a chunk must be whole blocks", splits_a_block
        )

    def simulate(self, settings: Settings, worker: SimulatedWorker) -> None:
        sizes = "--l1-size-gb 0.004 --l1-align-bytes 64"
        arguments = _server_arguments(settings, _SIMULATED_PORT, worker.block_size, sizes)
        _point_at(settings, _SIMULATED_PORT)
        worker.env["VLLM_KV_CACHE_LAYOUT"] = "LBHNC"
        worker.steps += [import_lmcache, partial(start_lmcache_server, arguments=arguments)]

    @contextmanager
    def server(self, users: list[Settings], layout: Layout) -> Iterator[None]:
        port = free_port()
        arguments = _server_arguments(users[0], port, layout.block_size, "--l1-size-gb 0.1")
        for each in users:
            _point_at(each, port)
        command = [sys.executable, "-m", "lmcache.v1.multiprocess.server", *arguments]
        with running("LMCache's server", command, port, {**os.environ, **_QUIET}):
            yield

    def set_up_live(self, settings: Settings, config: Config, sabotage: Sabotage) -> None:
        os.environ["VLLM_KV_CACHE_LAYOUT"] = "LBHNC"
        import_lmcache()

        def submit(real: Any, worker: Any, request_id: str, *arguments: Any, **keywords: Any) -> None:
            real(worker, request_id, *arguments, **keywords)
            if request_id in worker.retrieve_futures and sabotage.strikes(request_id):
                future, blocks = worker.retrieve_futures[request_id]
                failed = SimpleNamespace(query=future.query, result=lambda **_: False)
                worker.retrieve_futures[request_id] = failed, blocks

        adapter = "lmcache.integration.vllm.vllm_multi_process_adapter:LMCacheMPWorkerAdapter"
        wrap({f"{adapter}.submit_retrieve_request": submit})

    def engine_built(self) -> None:
        """The server has mapped the KV by now. Its files would outlive a worker that is killed."""
        for file in Path("/dev/shm").glob(f"lmcache_kv_{os.getpid()}_*"):
            file.unlink()


@cache
def installed_version() -> str:
    return metadata.version("lmcache") if find_spec("lmcache") else ""


def quiet_lmcache() -> None:
    """Before it is imported. It reports its usage unless it is told not to."""
    os.environ.update(_QUIET)
    os.environ.setdefault("LMCACHE_LOG_LEVEL", "CRITICAL")


def import_lmcache(*_: Process) -> None:
    """Where LMCache's connector does not import, vLLM would use an old copy of it in silence."""
    quiet_lmcache()
    find(f"{_CONNECTOR}:LMCacheMPConnector")


def _server_arguments(settings: Settings, port: int, block_size: int, sizes: str) -> list[str]:
    given = extra_config(settings).get(_SERVER_ARGUMENTS, "")
    return shlex.split(
        f"--chunk-size {CHUNK_BLOCKS * block_size} {sizes} --eviction-policy LRU {given} "
        f"--host {HOST} --port {port} --no-l1-use-lazy --disable-observability"
    )


def _point_at(settings: Settings, port: int) -> None:
    extra = extra_config(settings)
    extra.pop(_SERVER_ARGUMENTS, None)
    extra["lmcache.mp.server_urls"], extra["lmcache.mp.autostart"] = f"tcp://{HOST}:{port}", False
    extra["lmcache.mp.mp_transfer_mode"] = "lmcache_driven"  # as on a GPU
