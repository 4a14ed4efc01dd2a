"""vLLM's connector for Mooncake's store, to which each worker lends some memory."""

import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from random import Random
from typing import Any

from cluster.protocol.config import Config
from cluster.protocol.layout import Layout
from cluster.standins.net.tcp import HOST
from cluster.subjects.vllm.connectors.harness import (
    TIER_BLOCKS,
    Harness,
    Sabotage,
    Settings,
    SimulatedWorker,
    extra_config,
    give_file,
    some_of,
)
from cluster.subjects.vllm.connectors.mooncake import Mooncake, mooncake_on_a_cpu
from cluster.subjects.vllm.connectors.servers import free_port, running
from cluster.subjects.vllm.model.shape import page_bytes

_SETTINGS = {"metadata_server": "P2PHANDSHAKE", "protocol": "tcp"}


class MooncakeStore(Harness):
    serves = ("MooncakeStoreConnector",)
    stores_whole_blocks = True
    packages = Mooncake.packages

    def draw(self, config: Config, rng: Random) -> dict[str, Any]:
        size = rng.choice(TIER_BLOCKS) * page_bytes(config.engine.block_size)
        return some_of(
            rng, global_segment_size=size, save_decode_cache=True, lookup_async=True, lookup_prefetch_limit=2
        )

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
