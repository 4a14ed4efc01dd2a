"""Sets up `hunt --address`. The search knows nothing of Ray, so the two meet here."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from cluster.protocol.config import Config
from cluster.runtime.live.node_pool import node_pool
from cluster.runtime.live.shipping import code_paths
from cluster.search.isolated import is_isolated
from cluster.search.spread import parcel
from cluster.search.spread.hunt import SpreadSearch
from cluster.search.spread.node import NodeRunner
from cluster.search.warm_up import warm_up


@contextmanager
def search_on(address: str, config: Config, most_cores: int | None) -> Iterator[SpreadSearch]:
    """Yields once a node has imported the engine, so that a hunt's seconds go to its scenarios."""
    with tempfile.TemporaryDirectory(prefix="kvrig-") as scratch:
        (folder := Path(scratch, parcel.NAME)).mkdir()
        build = partial(NodeRunner, parcel.pack(config, folder))
        code = [*code_paths(replace(config, parts=())), str(folder)]
        with node_pool(address, code, build, most_cores) as pool:
            if is_isolated(config):
                warm_up(config)  # for the shrinker, while the nodes start
            pool.wait_for_a_node()
            yield SpreadSearch(pool)
