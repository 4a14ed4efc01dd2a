"""How a hunt draws a deployment: the model, its depth, and how each role lays its KV out."""

from collections.abc import Iterator
from random import Random

from msgspec.structs import replace

from cluster.protocol.config import ENGINES_OWN_MODELS, Config
from cluster.subjects.groups import groups_of, has_kind
from cluster.subjects.vllm.options import options_of, with_options
from cluster.subjects.vllm.real_model import has_real_layers, hf_overrides
from cluster.subjects.vllm.serve_args import LAYOUT, args_of, with_args
from cluster.subjects.vllm.transfer_config import connectors_of, harness_for

_MODELS = ("tiny-mla", "tiny-mla", "tiny-sparse-mla", "tiny-linear")
_MODEL_SHARE = 0.2
_DEEP_SHARE = 0.08
_DEPTH = 12  # every number of groups divides it
_SHARE = 0.1  # of the scenarios that can have it, for each of the rest
_PARTIAL_HIT_SHARE = 0.5
_UNLIKE_SHARE = 0.3


def with_a_model(config: Config, release: int, rng: Random) -> Config:
    """One whose layers are built by vLLM's own class for it."""
    if release < 36 or config.capture_experts or rng.random() >= _MODEL_SHARE:
        return config
    config = replace(config, model=rng.choice(_MODELS), groups=None)
    return with_options(config, mixed_precision=False)


def with_a_deployment(config: Config, release: int, rng: Random) -> Config:
    """Once the model and the connectors are settled. What the config sets already stays."""
    vary, given = config.search.vary, {name for role in config.rank_counts for name in args_of(config, role)}
    shallow = config.model in ENGINES_OWN_MODELS or not (
        has_real_layers(config) or _DEPTH % len(groups_of(config))
    )
    if "policies" in vary and shallow and not hf_overrides(config) and rng.random() < _DEEP_SHARE:
        config = with_args(config, "all", hf_overrides={"num_hidden_layers": _DEPTH})
    if release < 35 or "layout" not in vary:
        return config
    size, harnesses = config.engine.block_size, [harness_for(each) for each in connectors_of(config)]
    plain = {group.kind for group in groups_of(config)} <= {"full", "window"}
    units = [unit for unit in range(1, size) if size % unit == 0 and size // unit <= 8]
    hits_in_part = has_kind(config, "recurrent") and config.engine.prefix_cache and units
    if hits_in_part and "prefix_match_unit" not in given and rng.random() < _PARTIAL_HIT_SHARE:
        config = with_args(config, "all", prefix_match_unit=rng.choice(units))
    if (
        plain
        and not (options_of(config).mixed_precision or "kv_cache_dtype" in given)
        and rng.random() < _SHARE
    ):
        config = with_args(config, "all", kv_cache_dtype="fp8")
    if LAYOUT in given or "block_size" in given or options_of(config).kernel_block_size:
        return config
    layouts = (
        [each for each in harnesses[0].layouts if all(each in one.layouts for one in harnesses)]
        if harnesses
        else []
    )
    hand_offs = [each for each in harnesses if each.hands_off]
    if len(hand_offs) == len(harnesses) == 2 and plain and rng.random() < _UNLIKE_SHARE:
        return hand_offs[0].with_unlike_ends(config, rng)
    if "groups" in vary and (plain or has_kind(config, "recurrent")) and units[1:] and rng.random() < _SHARE:
        return with_options(config, kernel_block_size=rng.choice(units[1:]))
    if plain and layouts and config.model != "tiny-sparse-mla" and rng.random() < 1.5 * _SHARE:
        return with_args(config, "all", **{LAYOUT: rng.choice(layouts)})
    return config


def plainer_deployments(config: Config) -> Iterator[Config]:
    yield with_options(config, kernel_block_size=None)
    if config.model in ENGINES_OWN_MODELS:
        yield replace(config, model="tiny-dense", groups=groups_of(config))
    if config.model == "tiny-sparse-mla":
        yield replace(config, model="tiny-mla")
