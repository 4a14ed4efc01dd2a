"""`vllm.args`. Those that kvrig has a key for move to that key, and the rest stay for the engine."""

import os
from collections.abc import Iterator
from typing import Annotated, Any, TypedDict, get_args

import msgspec
from msgspec.structs import replace

from cluster.protocol.config import Config, Engine, Ranks
from cluster.protocol.errors import InputError
from cluster.protocol.ids import Role
from cluster.protocol.workload import Count
from cluster.subjects.vllm.options import Scope, options_of, with_options
from cluster.subjects.vllm.serve_line import normal_names, parse_line

Args = dict[str, Any]

LAYOUT = "VLLM_KV_CACHE_LAYOUT"
ENGINE_KEYS = {
    "block_size": "block_size",
    "max_num_batched_tokens": "max_batched_tokens",
    "max_num_seqs": "max_seqs",
    "enable_prefix_caching": "prefix_cache",
    "async_scheduling": "steps_in_flight",
    "num_gpu_blocks_override": "blocks",
}
"""Each with its key under `engine`. One that differs between the roles stays an argument."""

_RUN_KEYS = {"model": "model", "enable_return_routed_experts": "capture_experts"}


class _Overrides(TypedDict, total=False):
    num_hidden_layers: Annotated[int, msgspec.Meta(ge=1, le=1024)]


class _ReadByKvrig(TypedDict, total=False):
    """Before vLLM has judged them."""

    model: str
    dtype: str
    kv_cache_dtype: str
    async_scheduling: bool
    enable_expert_parallel: bool
    enable_return_routed_experts: bool
    disable_sliding_window: bool
    num_gpu_blocks_override: int
    prefix_match_unit: Count
    scheduler_cls: str
    hf_overrides: _Overrides
    kv_transfer_config: dict[str, Any]
    kv_events_config: dict[str, Any]
    speculative_config: dict[str, Any]


def args_of(config: Config, role: Role) -> Args:
    """Under the names of vLLM's `EngineArgs`, with environment variables in upper case."""
    return _given(config, "all") | _given(config, role)


def with_args(config: Config, scope: Scope, **changes: object) -> Config:
    """None takes an argument out."""
    mine = {name: value for name, value in (_given(config, scope) | changes).items() if value is not None}
    args = options_of(config).args | {scope: mine}
    return with_options(config, args={scope: each for scope, each in args.items() if each})


def without_each_arg(config: Config) -> Iterator[Config]:
    for name in dict.fromkeys(name for scope in options_of(config).args for name in _given(config, scope)):
        plainer = config
        for scope in options_of(config).args:
            plainer = with_args(plainer, scope, **{name: None})
        yield plainer


def config_of(config: Config, role: Role) -> Config:
    """With the `engine` that a role's arguments give it."""
    args, engine = args_of(config, role), config.engine
    if not (own := _engine_values(args)):
        return config
    # A role with smaller blocks gets more of them, so that its pool holds the same requests.
    blocks = engine.blocks * -(-engine.block_size // own.get("block_size", engine.block_size))
    return replace(config, engine=replace(engine, **{"blocks": blocks} | own))


def settled(config: Config) -> Config:
    """Raises `InputError` for text that is no command line, and where an argument contradicts its key."""
    if not options_of(config).args:
        return config
    parsed: dict[Scope, Args] = {}
    for scope, given in options_of(config).args.items():
        try:
            parsed[scope] = normal_names(given) if isinstance(given, dict) else parse_line(given)
            msgspec.convert(parsed[scope], _ReadByKvrig)
            if os.path.isdir(model := os.path.expanduser(parsed[scope].get("model", ""))):  # as in a shell
                parsed[scope]["model"] = os.path.abspath(model)
            msgspec.convert(_engine_values(parsed[scope]), Engine)
            msgspec.convert({"decode": parsed[scope].get("tensor_parallel_size", 1)}, Ranks)
        except (ValueError, TypeError, msgspec.ValidationError) as error:
            raise InputError(f"vllm.args.{scope}: {error}") from None
    config = _with_shared_keys(_with_role_keys(with_options(config, args=parsed)))
    return with_args(config, "all")


def _given(config: Config, scope: Scope) -> Args:
    args = options_of(config).args.get(scope, {})
    assert isinstance(args, dict), "`settled` has parsed each line"
    return args


def _engine_values(args: Args) -> Args:
    values = {key: args[name] for name, key in ENGINE_KEYS.items() if name in args}
    if "steps_in_flight" in values:
        values["steps_in_flight"] += 1
    if "blocks" in values:
        values["blocks"] -= 1  # the null block
    if count := drafter_in(args).get("num_speculative_tokens"):
        values["draft_tokens"] = count
    return values


def drafter_in(args: Args) -> Args:
    drafter: Args = args.get("speculative_config", {})
    return drafter


def _with_role_keys(config: Config) -> Config:
    ranks, connectors = config.ranks, dict(options_of(config).kv_transfer_config)
    for role in get_args(Role):
        args = args_of(config, role) if role in config.rank_counts else _given(config, role)
        if count := args.get("tensor_parallel_size"):
            _agree("tensor_parallel_size", f"ranks.{role}", ranks.of(role) in (1, count))
            ranks = replace(ranks, **{role: count})
        if settings := args.get("kv_transfer_config"):
            same = connectors.setdefault(role, settings) == settings
            _agree("kv_transfer_config", f"vllm.kv_transfer_config.{role}", same)
    config = with_options(replace(config, ranks=ranks), kv_transfer_config=connectors)
    return without_args(config, "tensor_parallel_size", "kv_transfer_config")


def _with_shared_keys(config: Config) -> Config:
    by_role = [args_of(config, role) for role in config.rank_counts]
    for name, key in _RUN_KEYS.items():
        if values := [args[name] for args in by_role if name in args]:
            if values[0] != values[-1]:
                raise InputError(f"vllm.args: `{name}` must be the same for every role")
            _agree(name, key, getattr(config, key) in (getattr(Config(), key), values[0]))
            config = replace(config, **{key: values[0]})
        config = without_args(config, name)
    for name, key in ENGINE_KEYS.items():
        if name in by_role[0] and by_role[0][name] == by_role[-1].get(name):
            value = _engine_values(by_role[0])[key]
            _agree(name, f"engine.{key}", getattr(config.engine, key) in (getattr(Engine(), key), value))
            config = without_args(replace(config, engine=replace(config.engine, **{key: value})), name)
    return config


def _agree(name: str, key: str, agrees: bool) -> None:
    if not agrees:
        raise InputError(f"vllm.args: the argument `{name}` contradicts `{key}`; leave one of them out")


def without_args(config: Config, *names: str) -> Config:
    for scope in options_of(config).args:
        config = with_args(config, scope, **dict.fromkeys(names))
    return config
