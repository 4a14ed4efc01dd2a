"""The kinds of parallelism that vLLM or kvrig cannot run together with something else."""

from collections.abc import Callable

from msgspec.structs import replace

from cluster.protocol.config import Config
from cluster.subjects.limits import Limit
from cluster.subjects.vllm.parallelism import most, with_whole_servers
from cluster.subjects.vllm.serve_args import without_args


def without(name: str) -> Callable[[Config], Config]:
    return lambda config: without_args(config, name)


def _without_kills(config: Config) -> Config:
    kinds = tuple(kind for kind in config.search.kinds if kind != "kill")
    faults = tuple(fault for fault in config.faults if fault.kind != "kill")
    return replace(config, faults=faults, search=replace(config.search, faults=kinds))


def _may_be_killed(config: Config) -> bool:
    drawn = "faults" in config.search.vary and config.search.faults and "kill" in config.search.faults
    return bool(drawn) or any(fault.kind == "kill" for fault in config.faults)


PARALLEL_LIMITS = (
    Limit(
        "workers: a role's count must be a multiple of its `data_parallel_size`",
        lambda c: c.workers != with_whole_servers(c).workers,
        {"layout": with_whole_servers},
    ),
    Limit(
        "faults: `kill` ends one engine, and under `data_parallel_size` vLLM would end its whole server",
        lambda c: most(c, "data") > 1 and _may_be_killed(c),
        {"faults": _without_kills},
    ),
)
