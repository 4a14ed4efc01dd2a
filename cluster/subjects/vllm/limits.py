"""What kvrig cannot run on vLLM, and how a hunt's scenario gets round each of these."""

from collections.abc import Iterator
from functools import partial
from typing import get_args

from msgspec.structs import replace

from cluster.model.describe import describe
from cluster.protocol.config import ENGINES_OWN_MODELS, Config, Ranks
from cluster.protocol.ids import Role
from cluster.protocol.layout import Group
from cluster.subjects.groups import groups_of, has_kind
from cluster.subjects.limits import Limit, with_engine
from cluster.subjects.proxies import known_proxy
from cluster.subjects.vllm.options import options_of, with_options
from cluster.subjects.vllm.parallel_limits import PARALLEL_LIMITS, parallel_limits_on
from cluster.subjects.vllm.real_model import has_real_layers, hf_overrides
from cluster.subjects.vllm.serve_args import args_of, without_args
from cluster.subjects.vllm.speculation import DRAFTER_LIMITS, has_draft_kv, without_drafter
from cluster.subjects.vllm.transfer_config import (
    connectors_of,
    harness_for,
    leaves,
    must_be_serial,
    real_proxies,
    settings_for,
)

_HYBRID = (Group("full"), Group("recurrent"))
_SMALLEST_STATE_BLOCK = 4  # below it, vLLM would raise the block size until a state fitted a page


def with_groups(config: Config, groups: tuple[Group, ...]) -> Config:
    if groups == groups_of(config):
        return config
    return replace(config, groups=groups, model="tiny-dense" if has_real_layers(config) else config.model)


def without_mamba(config: Config) -> Config:
    return with_groups(config, tuple(each for each in groups_of(config) if each.kind != "recurrent"))


def _has_mamba(config: Config) -> bool:
    return has_kind(config, "recurrent")


def _without_ranks(config: Config) -> Config:
    return replace(config, ranks=Ranks())


def _without_images(config: Config) -> Config:
    requests = tuple(replace(each, images=()) for each in config.workload.requests or ())
    return replace(config, workload=replace(config.workload, requests=requests))


def _has_a_useless_unit(config: Config) -> bool:
    units = {args_of(config, role).get("prefix_match_unit") for role in config.rank_counts}
    size = config.engine.block_size
    return any(
        size % unit or not _has_mamba(config)
        for unit in units - {None, size}
        if isinstance(unit, int) and unit > 0
    )


def _with_any_dispatch(config: Config) -> Config:
    return replace(config, proxy=replace(config.proxy, dispatch=None))


def _with_short_rings(config: Config) -> Config:
    size = config.engine.block_size
    groups = [replace(g, window=min(g.window, size)) if g.kind == "ring" else g for g in groups_of(config)]
    return replace(config, groups=tuple(groups))


def _most_drafts(config: Config) -> int:
    """vLLM pads a step with all of them, and a ring must hold them beside its window."""
    engine = config.engine
    rings = [engine.block_size - group.window for group in groups_of(config) if group.kind == "ring"]
    return max(0, min([engine.max_batched_tokens - 1, *rings]))


def _with_fewer_drafts(config: Config) -> Config:
    return with_engine(config, draft_tokens=_most_drafts(config))


def _names_no_connector(config: Config, role: Role) -> bool:
    if role not in config.rank_counts or not options_of(config).kv_transfer_config:
        return False
    found = list(leaves(settings_for(config, role)))
    return not (found and all(isinstance(each.get("kv_connector"), str) for each in found))


_without_drafts = partial(with_engine, draft_tokens=0)
_without_experts = partial(replace, capture_experts=False)
_in_one_precision = partial(with_options, mixed_precision=False)

LIMITS = (
    Limit(
        "model: plain attention would take the place of its MLA layers, so a pass would say nothing of them; "
        "its own need vLLM 0.36, and no `groups`, `capture_experts` or `vllm.mixed_precision`",
        lambda c: not has_real_layers(c) and describe(c).layout.latent,
    ),
    Limit(
        "model: its layers are its own, so leave out `groups`, `capture_experts` and `vllm.mixed_precision`",
        lambda c: (
            c.model in ENGINES_OWN_MODELS
            and (c.groups is not None or c.capture_experts or options_of(c).mixed_precision)
        ),
        {"groups": lambda c: replace(c, model="tiny-moe" if c.capture_experts else "tiny-dense")},
    ),
    Limit(
        "model: kvrig needs at least one layer of attention beside its recurrent ones",
        lambda c: has_real_layers(c) and groups_of(c) == (Group("recurrent"),),
    ),
    Limit(
        "workload.requests: kvrig runs only the text model of a real one, so `images` need a model such as "
        "`tiny-dense`",
        lambda c: has_real_layers(c) and any(each.images for each in c.workload.requests or ()),
        {"workload": _without_images},
    ),
    Limit(
        "vllm.kernel_block_size: must divide the block size",
        lambda c: c.engine.block_size % (options_of(c).kernel_block_size or 1),
        {"groups": partial(with_options, kernel_block_size=None)},
    ),
    Limit(
        "vllm.args: for plain layers, `hf_overrides` takes only a `num_hidden_layers` that the groups divide",
        lambda c: (
            not has_real_layers(c)
            and (
                hf_overrides(c).keys() - {"num_hidden_layers"}
                or hf_overrides(c).get("num_hidden_layers", 0) % (len(groups_of(c)) or 1)
            )
        ),
        {"groups": lambda c: without_args(c, "hf_overrides")},
    ),
    Limit(
        "vllm.args: vLLM takes `prefix_match_unit` only with Mamba layers, and it must divide the block size",
        _has_a_useless_unit,
        {"layout": lambda c: without_args(c, "prefix_match_unit")},
    ),
    Limit(
        "vllm.args: `prefix_match_unit` needs the prefix cache",
        lambda c: (
            not c.engine.prefix_cache
            and any("prefix_match_unit" in args_of(c, role) for role in c.rank_counts)
        ),
        {"policies": partial(with_engine, prefix_cache=True)},
    ),
    Limit(
        "vllm.args: `disable_sliding_window` does not reach plain layers, so give `groups` no window",
        lambda c: (
            not has_real_layers(c)
            and any(group.window for group in groups_of(c))
            and any(args_of(c, role).get("disable_sliding_window") for role in c.rank_counts)
        ),
        {"groups": lambda c: with_groups(c, (Group("full"),))},
    ),
    Limit(
        "vllm.args: `async_scheduling_depth` must be 2, for which kvrig sizes pools and judges progress",
        lambda c: any(args_of(c, role).get("async_scheduling_depth", 2) != 2 for role in c.rank_counts),
    ),
    Limit(
        "vllm.args: `hf_overrides` must be the same for every role",
        lambda c: any(args_of(c, role).get("hf_overrides", {}) != hf_overrides(c) for role in c.rank_counts),
    ),
    *PARALLEL_LIMITS,
    *DRAFTER_LIMITS,
    Limit(
        "groups: vLLM's ring is one block, so its `window` may be `engine.block_size` at most",
        lambda c: any(group.kind == "ring" and group.window > c.engine.block_size for group in groups_of(c)),
        {"groups": _with_short_rings},
    ),
    Limit(
        "groups: vLLM needs a `full` or a `window` group",
        lambda c: not any(group.cacheable for group in groups_of(c)),
        {"groups": lambda c: replace(c, groups=(Group("full"), *groups_of(c)))},
    ),
    Limit(
        "groups: in vLLM, `recurrent` must follow one `full` group, as in `model: tiny-mamba`",
        lambda c: _has_mamba(c) and groups_of(c) != _HYBRID and not has_real_layers(c),
        {"groups": partial(replace, groups=_HYBRID)},
    ),
    Limit(
        f"engine.block_size: must be at least {_SMALLEST_STATE_BLOCK} for Mamba layers in vLLM",
        lambda c: _has_mamba(c) and c.engine.block_size < _SMALLEST_STATE_BLOCK,
        {"groups": partial(with_engine, block_size=_SMALLEST_STATE_BLOCK)},
    ),
    Limit(
        "engine.draft_tokens: they must fit `engine.max_batched_tokens`, and a ring beside its window",
        lambda c: c.engine.draft_tokens > _most_drafts(c),
        {"policies": _with_fewer_drafts, "groups": _with_fewer_drafts},
    ),
    Limit(
        "transfer.mode: leave it at `pull`, and name NixlPushConnector in `vllm.kv_transfer_config`",
        lambda c: c.transfer.mode != "pull",
        {"layout": lambda c: replace(c, transfer=replace(c.transfer, mode="pull"))},
    ),
    Limit(
        "faults: on vLLM, `clock_skew` needs `runtime: sim`",
        lambda c: c.runtime != "sim" and any(fault.kind == "clock_skew" for fault in c.faults),
    ),
    Limit(
        "proxy.dispatch: on Ray, and with `capture_experts`, it must be `serial`",
        lambda c: must_be_serial(c) and c.proxy.dispatch not in (None, "serial"),
        {"proxy": _with_any_dispatch},
    ),
    Limit(
        "workload: on vLLM a `temperature` is 0, or from 0.01 to 2",
        lambda c: any(
            each and not 0.01 <= each <= 2
            for each in (c.workload.temperature, *[r.temperature for r in c.workload.requests or ()])
        ),
    ),
    Limit(
        "workload.requests: `images` and `pieces` need `runtime: sim`",
        lambda c: (
            c.runtime != "sim" and any(each.images or each.pieces for each in c.workload.requests or ())
        ),
    ),
    Limit(
        "capture_experts: kvrig does not run it with a request that has `pieces`",
        lambda c: c.capture_experts and any(each.pieces for each in c.workload.requests or ()),
        {"groups": _without_experts},
    ),
    Limit(
        "vllm.mixed_precision: needs two groups",
        lambda c: options_of(c).mixed_precision and len(groups_of(c)) < 2,
        {"groups": _in_one_precision},
    ),
    Limit(
        "vllm.mixed_precision: a Mamba state has its own types already",
        lambda c: options_of(c).mixed_precision and _has_mamba(c),
        {"groups": _in_one_precision},
    ),
    Limit(
        "vllm.mixed_precision: its groups' pages must be of one size, so leave out `kv_cache_dtype`",
        lambda c: (
            options_of(c).mixed_precision
            and any("kv_cache_dtype" in args_of(c, role) for role in c.rank_counts)
        ),
        {"groups": _in_one_precision},
    ),
    Limit(
        "vllm.connector: is not of the form module:name",
        lambda c: (options_of(c).connector or ":").count(":") != 1,
    ),
    Limit(
        "vllm.copies: needs `vllm.connector`, whose metadata it reads",
        lambda c: options_of(c).copies and not options_of(c).connector,
    ),
    Limit(
        "vllm.copies: runs only in the simulator, and without Mamba layers",
        lambda c: options_of(c).copies and (c.runtime != "sim" or _has_mamba(c)),
        {"groups": without_mamba},
    ),
    Limit(
        "vllm.kv_transfer_config: it names every connector, so leave out `offload`, `vllm.connector` and "
        "`vllm.extra_config`",
        lambda c: (
            options_of(c).kv_transfer_config
            and (c.offload.blocks or options_of(c).connector or options_of(c).extra_config)
        ),
    ),
    Limit(
        "offload.blocks: `vllm.connector` takes the offload tier's place, so leave this at 0",
        lambda c: options_of(c).connector and c.offload.blocks,
        {"layout": lambda c: replace(c, offload=replace(c.offload, blocks=0))},
    ),
    *[
        Limit(
            f"vllm.kv_transfer_config.{role}: name a `kv_connector` for the {role} workers",
            partial(_names_no_connector, role=role),
        )
        for role in sorted(get_args(Role))
    ],
)
"""Those that hold whatever is installed."""


def limits_on(release: int, config: Config) -> Iterator[Limit]:
    """Those of the installed release, and of the config's connectors."""
    yield Limit(
        f"model: {config.model} needs vLLM 0.36", lambda c: c.model in ENGINES_OWN_MODELS and release < 36
    )
    yield Limit(
        "vllm: Mamba layers need vLLM 0.35",
        lambda c: _has_mamba(c) and release < 35,
        {"groups": without_mamba},
    )
    yield Limit(
        "engine.draft_tokens: needs vLLM 0.33",
        lambda c: c.engine.draft_tokens and release < 33,
        {"policies": _without_drafts},
    )
    yield Limit(
        "capture_experts: in vLLM it needs the prefix cache, and with a hand-off, vLLM 0.35",
        lambda c: (
            c.capture_experts and not (c.engine.prefix_cache and (release >= 35 or c.workers.colocated))
        ),
        {"groups": _without_experts, "policies": partial(with_engine, prefix_cache=True)},
    )
    yield from parallel_limits_on(release, config)
    yield Limit(
        "vllm.args: a drafter with KV needs vLLM 0.36",
        lambda c: has_draft_kv(c) and release < 36,
        {"policies": without_drafter},
    )
    real = real_proxies(config)
    yield known_proxy(real, "this connector")
    yield Limit(
        "proxy.dispatch: this connector's decode leg needs the prefill leg's answer, so it must be `serial`",
        lambda c: (
            c.proxy.dispatch not in (None, "serial") and not any(each.dispatch for each in real.values())
        ),
    )
    for settings in connectors_of(config):
        name, harness = settings["kv_connector"], harness_for(settings, config)
        if reason := harness.why_unavailable_with(settings, release):
            yield Limit(f"vllm.kv_transfer_config: {name} cannot run: {reason}", lambda _: True)
        yield from harness.limits(settings)
    yield Limit(
        "engine.draft_tokens: kvrig does not run drafts with Mamba layers in vLLM",
        lambda c: c.engine.draft_tokens and _has_mamba(c),
        {"policies": _without_drafts, "groups": without_mamba},
    )
    yield Limit(
        "capture_experts: kvrig does not run it with ranks or Mamba layers in vLLM",
        lambda c: c.capture_experts and (c.has_ranks or _has_mamba(c)),
        {"groups": _without_experts, "layout": _without_ranks},
    )
