"""How a hunt draws a deployment: the model, its depth, and how each role lays its KV out."""

from collections.abc import Callable, Iterator
from random import Random

from msgspec.structs import replace

from cluster.model.describe import describe
from cluster.protocol.config import ENGINES_OWN_MODELS, Config, Dimension
from cluster.protocol.tokens import ALPHABET
from cluster.subjects.groups import groups_of, has_kind
from cluster.subjects.vllm.options import options_of, with_options
from cluster.subjects.vllm.real_model import has_real_layers
from cluster.subjects.vllm.serve_args import LAYOUT, args_of, with_args
from cluster.subjects.vllm.transfer_config import connectors_of, harness_for

_MODELS = ("tiny-mla", "tiny-mla", "tiny-sparse-mla", "tiny-linear")
_MODEL_SHARE = 0.2
_DEPTH = 12
_QUICK_PAGE_NS = 20_000


def with_a_model(config: Config, release: int, rng: Random) -> Config:
    """One whose layers are built by vLLM's own class for it."""
    if release < 36 or config.capture_experts or rng.random() >= _MODEL_SHARE:
        return config
    config = replace(config, model=rng.choice(_MODELS), groups=None)
    return with_options(config, mixed_precision=False)


def with_a_deployment(config: Config, release: int, rng: Random) -> Config:
    """Once the model and the connectors are settled. A kind of setting that the config has already stays."""
    for dimension, share, names, draw in _DRAWS:
        given = {name for role in config.rank_counts for name in args_of(config, role)}
        given |= {"kernel_block_size"} if options_of(config).kernel_block_size else set()
        may = dimension in config.search.vary and given.isdisjoint(names) and release >= 35
        if may and rng.random() < share:
            config = draw(config, rng)
    return config


def _deep(config: Config, rng: Random) -> Config:
    is_users = has_real_layers(config) and config.model not in ENGINES_OWN_MODELS
    if is_users or _DEPTH % len(groups_of(config)):
        return config
    return with_args(config, "all", hf_overrides={"num_hidden_layers": _DEPTH})


def _with_partial_hits(config: Config, rng: Random) -> Config:
    units = _parts_of_a_block(config)
    if not (units and has_kind(config, "recurrent") and config.engine.prefix_cache):
        return config
    return with_args(config, "all", prefix_match_unit=rng.choice(units))


def _in_fp8(config: Config, rng: Random) -> Config:
    fits = _is_plain(config) and not options_of(config).mixed_precision
    return with_args(config, "all", kv_cache_dtype="fp8") if fits else config


def _with_unlike_ends(config: Config, rng: Random) -> Config:
    harnesses = [harness_for(each, config) for each in connectors_of(config)]
    only_hands_off = len(harnesses) == 2 and all(each.hands_off for each in harnesses)
    return harnesses[0].with_unlike_ends(config, rng) if only_hands_off and _is_plain(config) else config


def _with_kernel_blocks(config: Config, rng: Random) -> Config:
    sizes = [size for size in _parts_of_a_block(config) if size > 1]
    fits = sizes and (_is_plain(config) or has_kind(config, "recurrent"))
    return with_options(config, kernel_block_size=rng.choice(sizes)) if fits else config


def _in_another_layout(config: Config, rng: Random) -> Config:
    """An indexer's pages differ from its layer's, which few layouts allow."""
    taken = [set(harness_for(each, config).layouts) for each in connectors_of(config)]
    if not (taken and _is_plain(config)) or config.model == "tiny-sparse-mla":
        return config
    return with_args(config, "all", **{LAYOUT: rng.choice(sorted(set.intersection(*taken)))})


def _is_plain(config: Config) -> bool:
    return {group.kind for group in groups_of(config)} <= {"full", "window"}


def _parts_of_a_block(config: Config) -> list[int]:
    size = config.engine.block_size
    return [size // count for count in range(2, 9) if size % count == 0]


_OF_PAGES = (LAYOUT, "block_size", "kernel_block_size")
_DRAWS: tuple[tuple[Dimension, float, tuple[str, ...], Callable[[Config, Random], Config]], ...] = (
    ("policies", 0.08, ("hf_overrides",), _deep),
    ("groups", 0.5, ("prefix_match_unit",), _with_partial_hits),
    ("groups", 0.1, ("kv_cache_dtype",), _in_fp8),
    ("layout", 0.3, _OF_PAGES, _with_unlike_ends),
    ("groups", 0.1, _OF_PAGES, _with_kernel_blocks),
    ("groups", 0.2, _OF_PAGES, _in_another_layout),
)
"""Each with its share of the scenarios that can have it, and the settings that it would overrule."""


def with_branches(config: Config, rng: Random) -> Config:
    """A hit ends inside a block only where an earlier prompt did. So some requests go on from such a prompt,
    as the branches of a conversation do, each along one text for a while."""
    requests, size = list(config.workload.requests or ()), config.engine.block_size
    if not any("prefix_match_unit" in args_of(config, role) for role in config.rank_counts):
        return config
    earlier, text = rng.choice(requests), rng.choices(range(ALPHABET), k=3 * size)
    at_ms = 0 if config.workload.concurrency else earlier.at_ms + rng.choice([20, 100, 400])
    for _ in range(rng.randint(1, 4)):
        own = rng.choices(range(ALPHABET), k=rng.randint(1, size))
        prompt = (*earlier.prompt_token_ids, *text[: rng.randint(0, len(text))], *own)
        requests.append(replace(earlier, prompt_token_ids=prompt, at_ms=at_ms))
    return replace(config, workload=replace(config.workload, requests=tuple(requests)))


def with_quick_kernels(config: Config) -> Config:
    """A torch operation on KV takes the link's time. To rearrange a load takes dozens, and on a slow link
    those would stop the engine for longer than a lease, as no GPU does."""
    if not (args_of(config, "decode").keys() - args_of(config, "prefill").keys()) & {LAYOUT, "block_size"}:
        return config
    page_bytes = (config.cost.kv_bytes_per_token or 0) * config.engine.block_size or describe(
        config
    ).layout.page_bytes
    least_gbps = round(page_bytes * 8 / _QUICK_PAGE_NS, 3)
    return replace(config, cost=replace(config.cost, link_gbps=max(config.cost.link_gbps, least_gbps)))


def plainer_deployments(config: Config) -> Iterator[Config]:
    yield with_options(config, kernel_block_size=None)
    if config.model in ENGINES_OWN_MODELS:
        yield replace(config, model="tiny-dense", groups=groups_of(config))
    if config.model == "tiny-sparse-mla":
        yield replace(config, model="tiny-mla")
