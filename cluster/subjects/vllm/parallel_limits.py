"""What vLLM or kvrig cannot run under each kind of parallelism."""

from collections.abc import Iterator
from functools import partial

from msgspec.structs import replace

from cluster.model.describe import describe
from cluster.protocol.config import BUILTIN_MODELS, Config
from cluster.protocol.ids import Role
from cluster.subjects.groups import groups_of
from cluster.subjects.limits import Limit
from cluster.subjects.vllm.harness import Settings
from cluster.subjects.vllm.model.shape import KV_HEADS
from cluster.subjects.vllm.parallelism import (
    DATA,
    DCP,
    PCP,
    PIPELINE,
    SIZES,
    most,
    splits_of,
    with_whole_servers,
)
from cluster.subjects.vllm.real_model import hf_config_of
from cluster.subjects.vllm.serve_args import args_of, with_args, without_args
from cluster.subjects.vllm.speculation import with_one_group
from cluster.subjects.vllm.transfer_config import harness_for, leaves, settings_for


def _without(name: str, config: Config) -> Config:
    return without_args(config, name)


def _without_kills(config: Config) -> Config:
    kinds = tuple(kind for kind in config.search.kinds if kind != "kill")
    faults = tuple(fault for fault in config.faults if fault.kind != "kill")
    return replace(config, faults=faults, search=replace(config.search, faults=kinds))


def _may_be_killed(config: Config) -> bool:
    drawn = "faults" in config.search.vary and config.search.faults and "kill" in config.search.faults
    return bool(drawn) or any(fault.kind == "kill" for fault in config.faults)


def _with_ranks_to_deal_to(config: Config) -> Config:
    """They must hold the same heads. Of a real model's heads, vLLM itself has the say."""
    heads = 1 if describe(config).layout.latent or config.model not in BUILTIN_MODELS else KV_HEADS
    counts = {
        role: heads * split.decode_context
        for role, split in splits_of(config).items()
        if max(1, split.tensor // heads) % split.decode_context
    }
    return replace(config, ranks=replace(config.ranks, **counts))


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
    Limit(
        "faults: on vLLM, `rank` needs `runtime: sim`",
        lambda c: c.runtime != "sim" and any(fault.rank is not None for fault in c.faults),
    ),
    Limit(
        f"vllm.args: vLLM's common MLA layer does not take both `{PCP}` and `{DCP}`",
        lambda c: any(min(each.prefill_context, each.decode_context) > 1 for each in splits_of(c).values()),
        {"layout": partial(_without, PCP)},
    ),
    Limit(
        f"vllm.args: `{DCP}` must divide the number of ranks that hold the same KV head",
        lambda c: most(c, "decode_context") > 1 and c != _with_ranks_to_deal_to(c),
        {"layout": _with_ranks_to_deal_to},
    ),
    Limit(
        f"vllm.args: kvrig runs `{DCP}` only for a model with one `full` group",
        lambda c: most(c, "decode_context") > 1 and [group.kind for group in groups_of(c)] != ["full"],
        {"groups": with_one_group, "layout": partial(_without, DCP)},
    ),
    Limit(
        f"vllm.args: vLLM takes `{PCP}` only for a model with MLA",
        lambda c: most(c, "prefill_context") > 1 and not describe(c).layout.latent,
        {"layout": partial(_without, PCP)},
    ),
    Limit(
        f"vllm.args: kvrig does not run drafts under `{PCP}`",
        lambda c: most(c, "prefill_context") > 1 and c.engine.draft_tokens,
        {"layout": partial(_without, PCP)},
    ),
    Limit(
        f"capture_experts: kvrig does not run it under `{PIPELINE}`",
        lambda c: c.capture_experts and most(c, "pipeline") > 1,
        {"layout": partial(_without, PIPELINE)},
    ),
)


def parallel_limits_on(release: int, config: Config) -> Iterator[Limit]:
    """Those of the installed release, and of the config's connectors."""
    for name in SIZES:
        for role in config.rank_counts:
            if args_of(config, role).get(name, 1) == 1:
                continue
            reasons = ["kvrig needs vLLM 0.36 to run it"] * (release < 36 and name != DATA)
            for settings in leaves(settings_for(config, role)):
                reasons += [reason for its, reason in _refusals(config, role, settings) if its == name]
            if reasons:
                yield Limit(
                    f"vllm.args, for {role}: `{name}`: {reasons[0]}",
                    lambda _: True,
                    {"layout": partial(_without_for_role, name, role)},
                )


def _without_for_role(name: str, role: Role, config: Config) -> Config:
    plainer = with_args(config, role, **{name: None})
    return without_args(config, name) if name in args_of(plainer, role) else plainer


def _has_a_lone_latent_layer(config: Config, stages: int) -> bool:
    return describe(config).layout.latent and hf_config_of(config)["num_hidden_layers"] < 2 * stages


def _refusals(config: Config, role: Role, settings: Settings) -> Iterator[tuple[str, str]]:
    """Each argument that the connector cannot have on such a worker, and why. vLLM would stop at the start
    with some of these, and fail every handshake with the others."""
    name, extra = (
        next(iter(harness_for(settings, config).serves), ""),
        settings.get("kv_connector_extra_config", {}),
    )
    splits = splits_of(config)
    mine, dealt = splits[role], {split.decode_context for split in splits.values()}
    if name.startswith("Nixl"):
        pushes = name == "NixlPushConnector"
        if settings.get("kv_role") != "kv_producer" or extra.get("bidirectional_kv_xfer"):
            for each in PIPELINE, PCP:
                yield each, "NIXL takes it only for a `kv_producer`, without `bidirectional_kv_xfer`"
        if dealt != {1} and not pushes:
            yield PIPELINE, f"NIXL does not read from stages beside `{DCP}`"
        if len(dealt) > 1:
            yield PCP, f"NIXL does not take it where only decode has `{DCP}`"
        if len(dealt) > 1 and pushes:
            yield DCP, "NIXL pushes only if prefill and decode have the same"
        if mine.decode_context != mine.tensor and not pushes:
            yield DCP, "NIXL reads only if it spans all the ranks"
    if name in ("MooncakeConnector", "MooncakePullConnector"):
        yield PCP, "each of its ranks would start Mooncake's bootstrap server, or release the same lease"
        if config.runtime != "sim" and role == "prefill":
            yield DATA, "on Ray, kvrig cannot give its engines one bootstrap server of Mooncake's"
        stages = {split.pipeline for split in splits.values()}
        if len(stages) > 1 and _has_a_lone_latent_layer(config, max(stages)):
            yield PIPELINE, "Mooncake takes a stage's only MLA layer for a packed row, which it cannot align"
        if extra.get("transfer_mode") == "layerwise":
            yield DCP, "Mooncake does not take it with `transfer_mode: layerwise`"
    if name == "MoRIIOConnector":
        yield PCP, "its ranks would all listen on one port of MoRIIO's"
        if role != "prefill" or extra.get("read_mode"):
            yield PIPELINE, "MoRIIO takes it only for prefill, without `read_mode`"
        deals_out = splits.get("prefill", mine).decode_context == 1 and describe(config).layout.latent
        if len(dealt) > 1 and (extra.get("read_mode") or not deals_out):
            yield (
                DCP,
                "MoRIIO needs the same on both sides, unless it writes MLA's KV from a prefill without it",
            )
        if len(dealt) == 1 and len({split.tensor for split in splits.values()}) > 1:
            yield DCP, "MoRIIO then needs as many ranks on both sides"
