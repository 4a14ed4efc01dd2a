"""vLLM's connector for Mooncake's store, to which each worker lends some memory."""

import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import ClassVar

from cluster.protocol.config import Config
from cluster.protocol.layout import Layout
from cluster.standins.net.tcp import HOST
from cluster.subjects.not_drawn import ADDRESS, HARDWARE, TIMEOUT
from cluster.subjects.vllm.connectors.drawing import TIER_BLOCKS, Drawn, Options
from cluster.subjects.vllm.connectors.harness import Sabotage, ShippedHarness, extra_config, give_file
from cluster.subjects.vllm.connectors.mooncake import Mooncake, mooncake_on_a_cpu
from cluster.subjects.vllm.connectors.servers import free_port, running
from cluster.subjects.vllm.harness import Settings, SimulatedWorker
from cluster.subjects.vllm.real_model import block_bytes

_SETTINGS = {"metadata_server": "P2PHANDSHAKE", "protocol": "tcp"}


class MooncakeStore(ShippedHarness):
    serves = ("MooncakeStoreConnector",)
    stores_whole_blocks = True
    packages = Mooncake.packages
    options: ClassVar[Options] = {
        "global_segment_size": Drawn(  # a key of Mooncake's own file, to which kvrig moves it
            lambda config: [blocks * block_bytes(config) for blocks in TIER_BLOCKS], 0.35
        ),
        "save_decode_cache": Drawn((True,), 0.35),
        "lookup_async": Drawn((True,), 0.35),
        "lookup_prefetch_limit": Drawn((2,), 0.35),
        "load_async": "vLLM asserts that it is left on",
        "enable_lookup": Drawn((False,), 0.05),
        "cache_prefix": Drawn(("a",)),
        "enable_group_semantics": Drawn((True,)),
        "enable_cross_layers_blocks": Drawn((True,)),
        "reuse_pd_transfer_engine": HARDWARE,
        "custom_mem_pool": HARDWARE,
        **dict.fromkeys(["lookup_rpc_port", "preferred_segment"], ADDRESS),
        **dict.fromkeys(["lookup_prefetch_ttl_s", "lookup_timeout_s"], TIMEOUT),
        **dict.fromkeys(
            ["enable_store_tp_lcm", "prefill_tp_sizes", "store_chunk_size", "store_pp_size", "store_tp_size"],
            "a hunt leaves each rank its own part of the store",
        ),
    }

    def simulate(self, settings: Settings, worker: SimulatedWorker) -> None:
        """Of Mooncake's own settings, only the segment's size matters here."""
        size = extra_config(settings).pop("global_segment_size", 1 << 30)
        text = json.dumps(_SETTINGS | {"global_segment_size": size})
        worker.steps.append(partial(give_file, variable="MOONCAKE_CONFIG_PATH", text=text))

    @contextmanager
    def server(self, users: list[Settings], layout: Layout) -> Iterator[None]:
        with (
            master_server() as master,
            tempfile.NamedTemporaryFile("w", prefix="kvrig-", suffix=".json") as file,
        ):
            settings = _SETTINGS | {
                "master_server_address": master,
                "global_segment_size": extra_config(users[0]).get("global_segment_size", 1 << 26),
                "local_buffer_size": 1 << 24,
            }
            json.dump(settings, file)
            file.flush()
            for each in users:
                extra_config(each)["settings_file"] = file.name
            yield

    def set_up_live(self, settings: Settings, config: Config, sabotage: Sabotage) -> None:
        os.environ["MOONCAKE_CONFIG_PATH"] = extra_config(settings).pop("settings_file")
        mooncake_on_a_cpu()


@contextmanager
def master_server() -> Iterator[str]:
    """Runs Mooncake's own, and gives its address."""
    package, port = find_spec("mooncake"), free_port()
    assert package and package.submodule_search_locations
    master = Path(package.submodule_search_locations[0], "mooncake_master")
    if not os.access(master, os.X_OK):  # its wheel leaves that to its launcher
        master.chmod(master.stat().st_mode | 0o111)
    command = [str(master), f"-rpc_address={HOST}", f"-rpc_port={port}", "-enable_metric_reporting=false"]
    command += [f"-metrics_host={HOST}", f"-metrics_port={free_port()}"]
    with running("mooncake_master", command, port, dict(os.environ)):
        yield f"{HOST}:{port}"
