"""What kvrig cannot run on SGLang, and how a hunt's scenario gets round each of these."""

from functools import partial
from typing import Any

from msgspec.structs import replace

from cluster.model.describe import describe
from cluster.model.files import description_folder, read_json
from cluster.model.shape.keys import Keys
from cluster.protocol.config import Config, Ranks
from cluster.protocol.layout import Group
from cluster.protocol.proxy import Proxy
from cluster.subjects.groups import groups_of
from cluster.subjects.limits import Limit, with_engine
from cluster.subjects.proxies import RealProxies, known_proxy
from cluster.subjects.sglang.arguments import allocates_late, has_silent_ranks, slices_heads
from cluster.subjects.sglang.options import options_of


def with_page_size(config: Config) -> Config:
    """`page_size` is another name for `engine.block_size`."""
    size = next(iter(_page_sizes(config)), None)
    return with_engine(config, block_size=size) if type(size) is int and 1 <= size <= 4096 else config


def _page_sizes(config: Config) -> list[Any]:
    arguments = [options_of(config).args.of(role) for role in config.rank_counts]
    return [each["page_size"] for each in arguments if "page_size" in each]


def _with_a_window_at_most(config: Config) -> Config:
    windows = [Group("window", max(2, each.window)) for each in groups_of(config) if "window" in each.kind]
    return replace(config, groups=(Group("full"), *windows[:1]))


def _with_one_rank(config: Config) -> Config:
    return replace(config, ranks=Ranks())


def _has_unified_memory(config: Config) -> bool:
    return any(options_of(config).args.of(role).get("enable_unified_memory") for role in config.rank_counts)


def _has_indexer(config: Config) -> bool:
    model = describe(config)
    if model.builtin:
        return model.source == "tiny-sparse-mla"
    return bool(Keys(read_json(description_folder(model.source) / "config.json")).get("index_head_dim"))


REAL_PROXIES: RealProxies = {"example": Proxy(), "llm-d": Proxy(cancels=False)}
"""The example is SGLang's own router. Each sends both legs at once, which is all that SGLang takes."""

LIMITS = (
    Limit(
        "model: it has a sparse-attention indexer, and kvrig does not run SGLang's pool for that; use a "
        "model without `index_head_dim`",
        _has_indexer,
    ),
    known_proxy(REAL_PROXIES, "SGLang"),
    Limit(
        "groups: SGLang gets a `full` group, alone or before a `window` group; try `model: tiny-dense`",
        lambda c: [group.kind for group in groups_of(c)] not in (["full"], ["full", "window"]),
        {"groups": _with_a_window_at_most},
    ),
    Limit(
        "groups: SGLang takes a window of 1 for none; make it 2 or more",
        lambda c: any(group.window == 1 for group in groups_of(c)),
        {"groups": _with_a_window_at_most},
    ),
    Limit(
        "groups: kvrig gives SGLang an MLA model with one `full` group only, and no window",
        lambda c: len(groups_of(c)) > 1 and describe(c).layout.latent,
        {"groups": partial(replace, groups=(Group("full"),))},
    ),
    Limit(
        "ranks: SGLang hands KV over only where one role's ranks divide the other's",
        lambda c: max(c.rank_counts.values()) % min(c.rank_counts.values()),
        {"layout": _with_one_rank},
    ),
    Limit(
        "sglang.args: with `enable_unified_memory`, SGLang cannot hand KV over between unequal `ranks`",
        lambda c: slices_heads(c) and _has_unified_memory(c),
        {"layout": _with_one_rank},
    ),
    Limit(
        "sglang.args: with MLA and `prefill_complete`, SGLang wants no fewer `ranks` for decode than prefill",
        lambda c: allocates_late(c) and has_silent_ranks(c),
        {"layout": _with_one_rank},
    ),
    Limit(
        "engine.draft_tokens: kvrig runs no drafter of SGLang's with `enable_unified_memory`",
        lambda c: c.engine.draft_tokens and _has_unified_memory(c),
        {"policies": partial(with_engine, draft_tokens=0)},
    ),
    Limit(
        "capture_experts: kvrig does not run SGLang's capture of routed experts",
        lambda c: c.capture_experts,
        {"groups": partial(replace, capture_experts=False)},
    ),
    Limit(
        "sglang.args: `page_size` must be one whole number from 1 to 4096 for every role",
        lambda c: any(size != c.engine.block_size for size in _page_sizes(c)),
        {"groups": with_page_size},
    ),
)
