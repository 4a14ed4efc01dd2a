"""Finds the host tables of both halves of an engine's connectors."""

from collections.abc import Callable
from typing import Any

from cluster.subjects.hosted.host_tables import HostTables
from cluster.subjects.vllm.model.engine import leaf_connectors, runners_of

_CONNECTOR_PACKAGES = ("vllm.distributed.kv_transfer", "vllm.v1.kv_offload", "vllm.v1.simple_kv_offload")


def connector_tables(core: Any, request_in: Callable[[str], int | None]) -> HostTables:
    halves = [
        core.scheduler.connector,
        *[getattr(each.kv_connector, "kv_connector", None) for each in runners_of(core)],
    ]
    roots = [leaf for half in halves for leaf in leaf_connectors(half)]
    modules = {type(root).__module__ for root in roots}
    own = {module.partition(".")[0] for module in modules} - {"vllm", "cluster"}
    places = (*own, *modules, *_CONNECTOR_PACKAGES)
    return HostTables(roots, request_in, lambda module: module.startswith(places))
