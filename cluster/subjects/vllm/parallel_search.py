"""How a hunt draws vLLM's kinds of parallelism, beyond tensor-parallel ranks."""

from random import Random

from cluster.protocol.config import Config
from cluster.protocol.ids import Role
from cluster.subjects.vllm.parallelism import SIZES
from cluster.subjects.vllm.serve_args import args_of, with_args

_SHARE = 0.06  # of the scenarios, for each kind. Every rank costs as much as a worker


def with_parallelism(config: Config, rng: Random) -> Config:
    """What the config has already stays, and gets no other kind beside it."""
    if any(name in args_of(config, role) for role in config.rank_counts for name in SIZES):
        return config
    for draw in (_with_data_ranks,):
        if rng.random() < _SHARE:
            config = draw(config, rng)
    return config


def _some_roles(config: Config, rng: Random) -> list[Role]:
    roles = list(config.rank_counts)
    return rng.choice([roles, roles[:1], roles[-1:]])


def _with_data_ranks(config: Config, rng: Random) -> Config:
    for role in _some_roles(config, rng):
        config = with_args(config, role, data_parallel_size=2)
    return with_args(config, "all", enable_expert_parallel=True) if rng.random() < 0.7 else config
