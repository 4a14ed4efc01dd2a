"""What each real transfer library needs on Ray, and the one call of it that `transfer_fail` makes fail."""

import json
import os
import shlex
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from typing import Any, ClassVar, Protocol

from cluster.protocol.config import Config
from cluster.protocol.layout import Layout
from cluster.subjects.vllm.real.connectors import Settings, extra_config
from cluster.subjects.vllm.real.live.servers import HOST, free_port, reserve_port, running

_CONNECTORS = "vllm.distributed.kv_transfer.kv_connector.v1"


class Sabotage(Protocol):
    """Says whether a transfer must fail. Any thread may ask."""

    def strikes(self, request_id: str) -> bool: ...

    def strikes_addresses(self, addresses: Sequence[int]) -> bool: ...


class Library:
    """The defaults suit a user's own connector."""

    needs: ClassVar[dict[str, str]] = {}  # packages, by the module that each gives
    refusal = ""
    can_fail = False  # whether `set_up` makes it heed the `Sabotage`

    @contextmanager
    def server(self, users: list[Settings], layout: Layout) -> Iterator[None]:
        """In the driver. It may tell its users where the server is."""
        yield

    def set_up(self, settings: Settings, config: Config, sabotage: Sabotage) -> None:
        """In a worker, before its engine is built."""

    def engine_built(self) -> None:
        pass


class Nixl(Library):
    needs: ClassVar = {"nixl": "nixl"}
    can_fail = True

    def set_up(self, settings: Settings, config: Config, sabotage: Sabotage) -> None:
        os.environ.update(VLLM_NIXL_SIDE_CHANNEL_HOST=HOST, VLLM_NIXL_SIDE_CHANNEL_PORT=str(reserve_port()))
        os.environ.setdefault("UCX_TLS", "tcp,self,sm")
        os.environ.setdefault("UCX_NET_DEVICES", "lo")
        extra_config(settings).setdefault("kv_lease_duration", round(config.transfer.lease_s))
        module: Any = import_module(f"{_CONNECTORS}.nixl.base_worker")

        class FailingAgent(module.NixlWrapper):  # type: ignore[misc]
            def make_prepped_xfer(self, *arguments: Any, notif_msg: bytes = b"", **keywords: Any) -> Any:
                if sabotage.strikes(notif_msg.decode()):
                    raise ConnectionError("an injected transfer_fail")
                return super().make_prepped_xfer(*arguments, notif_msg=notif_msg, **keywords)

        module.NixlWrapper = FailingAgent


class Mooncake(Library):
    needs: ClassVar = {"mooncake": "mooncake-transfer-engine-non-cuda"}
    can_fail = True

    def set_up(self, settings: Settings, config: Config, sabotage: Sabotage) -> None:
        port, extra = reserve_port(), extra_config(settings)
        os.environ["VLLM_MOONCAKE_BOOTSTRAP_PORT"] = str(port)
        os.environ["VLLM_MOONCAKE_ABORT_REQUEST_TIMEOUT"] = str(round(config.transfer.lease_s))
        extra.setdefault("mooncake_protocol", "tcp")
        extra["bootstrap_url"] = f"http://{HOST}:{port}"
        _mooncake_on_a_cpu()
        module: Any = import_module(f"{_CONNECTORS}.mooncake.mooncake_connector")
        bootstrap_server = module.MooncakeBootstrapServer

        class FailingEngine(module.TransferEngine):  # type: ignore[misc]
            def batch_transfer_sync_write(self, peer: str, sources: list[int], *rest: Any) -> Any:
                if sabotage.strikes_addresses(sources):
                    return -1
                return super().batch_transfer_sync_write(peer, sources, *rest)

        module.TransferEngine = FailingEngine
        module.MooncakeBootstrapServer = lambda _, *rest, **more: bootstrap_server(HOST, *rest, **more)


class MooncakeStore(Library):
    needs = Mooncake.needs

    @contextmanager
    def server(self, users: list[Settings], layout: Layout) -> Iterator[None]:
        package, port = find_spec("mooncake"), free_port()
        assert package and package.submodule_search_locations
        master = Path(package.submodule_search_locations[0], "mooncake_master")
        if not os.access(master, os.X_OK):  # its wheel leaves that to its launcher
            master.chmod(master.stat().st_mode | 0o111)
        command = [str(master), f"-rpc_address={HOST}", f"-rpc_port={port}", "-enable_metric_reporting=false"]
        command += [f"-metrics_host={HOST}", f"-metrics_port={free_port()}"]
        settings = {
            "metadata_server": "P2PHANDSHAKE",
            "master_server_address": f"{HOST}:{port}",
            "protocol": "tcp",
            "global_segment_size": extra_config(users[0]).get("global_segment_size", 1 << 26),
            "local_buffer_size": 1 << 24,
        }
        with tempfile.NamedTemporaryFile("w", prefix="kvrig-", suffix=".json") as file:
            json.dump(settings, file)
            file.flush()
            for each in users:
                extra_config(each)["settings_file"] = file.name
            with running("mooncake_master", command, port, dict(os.environ)):
                yield

    def set_up(self, settings: Settings, config: Config, sabotage: Sabotage) -> None:
        os.environ["MOONCAKE_CONFIG_PATH"] = extra_config(settings).pop("settings_file")
        _mooncake_on_a_cpu()


class LMCache(Library):
    needs: ClassVar = {"lmcache": "lmcache"}
    can_fail = True
    _QUIET: ClassVar = {"LMCACHE_TRACK_USAGE": "false", "DO_NOT_TRACK": "1", "LMCACHE_DISABLE_BANNER": "1"}

    @contextmanager
    def server(self, users: list[Settings], layout: Layout) -> Iterator[None]:
        port, given = free_port(), extra_config(users[0]).get("lmcache.mp.autostart.server_args", "")
        arguments = (
            f"--chunk-size {2 * layout.block_size} --l1-size-gb 0.1 --eviction-policy LRU {given} "
            f"--host {HOST} --port {port} --no-l1-use-lazy --disable-observability"
        )
        for each in users:
            extra_config(each).update(
                {
                    "lmcache.mp.server_urls": f"tcp://{HOST}:{port}",
                    "lmcache.mp.autostart": False,
                    "lmcache.mp.mp_transfer_mode": "lmcache_driven",
                }
            )
        command = [sys.executable, "-m", "lmcache.v1.multiprocess.server", *shlex.split(arguments)]
        with running("LMCache's server", command, port, {**os.environ, **self._QUIET}):
            yield

    def set_up(self, settings: Settings, config: Config, sabotage: Sabotage) -> None:
        os.environ.update(self._QUIET, VLLM_KV_CACHE_LAYOUT="LBHNC")
        import_module("lmcache.integration.vllm.lmcache_mp_connector")  # or vLLM would use an old copy
        adapter = import_module("lmcache.integration.vllm.vllm_multi_process_adapter").LMCacheMPWorkerAdapter
        submit = adapter.submit_retrieve_request

        def failing_submit(worker: Any, request_id: str, *arguments: Any, **keywords: Any) -> None:
            submit(worker, request_id, *arguments, **keywords)
            if request_id in worker.retrieve_futures and sabotage.strikes(request_id):
                future, blocks = worker.retrieve_futures[request_id]
                failed = SimpleNamespace(query=future.query, result=lambda **_: False)
                worker.retrieve_futures[request_id] = failed, blocks

        adapter.submit_retrieve_request = failing_submit

    def engine_built(self) -> None:
        """The server has mapped the KV by now. Its files would outlive a worker that is killed."""
        for file in Path("/dev/shm").glob(f"lmcache_kv_{os.getpid()}_*"):
            file.unlink()


class NeedsGpu(Library):
    refusal = "copies through a GPU's driver, and vLLM runs on CPUs here"


_LIBRARIES = {
    "NixlConnector": Nixl(),
    "NixlPullConnector": Nixl(),
    "NixlPushConnector": Nixl(),
    "MooncakeConnector": Mooncake(),
    "MooncakeStoreConnector": MooncakeStore(),
    "LMCacheMPConnector": LMCache(),
    "OffloadingConnector": NeedsGpu(),
    "SimpleCPUOffloadConnector": NeedsGpu(),
    "MoRIIOConnector": NeedsGpu(),
}


def library_for(connector: str) -> Library:
    return _LIBRARIES.get(connector) or Library()


def _mooncake_on_a_cpu() -> None:
    os.environ.setdefault("MC_TCP_BIND_ADDRESS", HOST)
    vars(import_module("torch.accelerator"))["current_device_index"] = lambda: 0
