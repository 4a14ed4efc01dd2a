"""How a hunt draws a drafter with KV, and vLLM's kinds of parallelism beyond tensor-parallel ranks."""

from random import Random

from msgspec.structs import replace

from cluster.model.describe import describe
from cluster.protocol.config import Config
from cluster.protocol.ids import Role
from cluster.subjects.limits import with_engine
from cluster.subjects.vllm.model.shape import KV_HEADS
from cluster.subjects.vllm.parallelism import DATA, DCP, PCP, PIPELINE, SIZES, most, splits_of
from cluster.subjects.vllm.real_model import hf_overrides
from cluster.subjects.vllm.serve_args import args_of, with_args, without_args
from cluster.subjects.vllm.speculation import WITH_KV, with_one_group
from cluster.subjects.vllm.transfer_config import connectors_of, harness_for

_SHARE = 0.06  # of the scenarios, for each. Every rank costs as much as a worker
_UNLIKE_STAGES_SHARE = 0.4  # few real models have layers that their stages divide
_SHARE_BESIDE = 0.25  # of those that have an earlier one, since deployments seldom have just one


def with_parallelism(config: Config, release: int, rng: Random) -> Config:
    """What the config has already stays. The limits then take out what its connectors cannot have."""
    given = {name for role in config.rank_counts for name in args_of(config, role)}
    draws = []
    if "layout" in config.search.vary and given.isdisjoint(SIZES):
        draws += [_with_data_ranks, _with_stages, _with_decode_context, _with_prefill_context]
    if "policies" in config.search.vary and "speculative_config" not in given:
        draws.append(_with_drafter)
    share = _SHARE
    for draw in draws:
        if rng.random() < share and (release >= 36 or draw is _with_data_ranks):
            config, share = draw(config, rng), _SHARE_BESIDE
    staged = most(config, "pipeline") == 2 and "groups" in config.search.vary and not hf_overrides(config)
    if staged and rng.random() < _UNLIKE_STAGES_SHARE:
        config = with_args(with_one_group(config), "all", hf_overrides={"num_hidden_layers": 3})
    return config


def with_like_dealing(config: Config) -> Config:
    """Mooncake corrupts every hand-off between workers that deal a block's tokens out differently, which
    `vllm-mooncake-unlike-dcp` shows. A hunt would find nothing else in such a scenario."""
    names = {name for each in connectors_of(config) for name in harness_for(each, config).serves}
    unlike = len({split.decode_context for split in splits_of(config).values()}) > 1
    if unlike and names & {"MooncakeConnector", "MooncakePullConnector"} and "layout" in config.search.vary:
        return without_args(config, DCP)
    return config


def _some_roles(config: Config, rng: Random) -> list[Role]:
    roles = list(config.rank_counts)
    return rng.choice([roles, roles, roles[:1], roles[-1:]])


def _with_one_group(config: Config, latent: bool) -> Config:
    return with_one_group(config, latent) if "groups" in config.search.vary else config


def _with_data_ranks(config: Config, rng: Random) -> Config:
    for role in _some_roles(config, rng):
        config = with_args(config, role, **{DATA: 2})
        config = _with_tensor_ranks(config, role, rng.choice([1, 1, 2]))
    return with_args(config, "all", enable_expert_parallel=True) if rng.random() < 0.7 else config


def _with_stages(config: Config, rng: Random) -> Config:
    for role in _some_roles(config, rng):
        config = with_args(config, role, **{PIPELINE: 2})
        config = _with_tensor_ranks(config, role, min(2, config.ranks.of(role)))
    return config


def _with_decode_context(config: Config, rng: Random) -> Config:
    config = _with_one_group(config, latent=rng.random() < 0.8)
    ranks = 2 if describe(config).layout.latent else 2 * KV_HEADS
    for role in _some_roles(config, rng):
        config = _with_tensor_ranks(with_args(config, role, **{DCP: 2}), role, ranks)
    return config


def _with_prefill_context(config: Config, rng: Random) -> Config:
    role, config = next(iter(config.rank_counts)), _with_one_group(config, latent=True)
    if not describe(config).layout.latent or splits_of(config)[role].decode_context > 1:
        return config
    return _with_tensor_ranks(with_args(config, role, **{PCP: 2}), role, 1)


def _with_tensor_ranks(config: Config, role: Role, count: int) -> Config:
    return replace(config, ranks=replace(config.ranks, **{role: count}))


def _with_drafter(config: Config, rng: Random) -> Config:
    config = with_engine(_with_one_group(config, latent=rng.random() < 0.3), draft_tokens=rng.randint(1, 3))
    return with_args(config, "all", speculative_config={"method": rng.choice(WITH_KV)})
