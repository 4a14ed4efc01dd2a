"""Checks the `sglang` section against the arguments and variables that the installed SGLang has."""

import difflib
from collections.abc import Collection
from functools import cache
from typing import Any

import msgspec
from sglang.srt.environ import EnvField, envs
from sglang.srt.server_args import ServerArgs

from cluster.protocol.config import Config
from cluster.protocol.errors import InputError
from cluster.subjects.sglang.arguments import FIXED, as_variable, backend
from cluster.subjects.sglang.installed import READ_AT_IMPORT
from cluster.subjects.sglang.model.server import SCHEDULER_CONSTANTS
from cluster.subjects.sglang.options import options_of

_NOT_SIMULATED = (
    "disaggregation_decode_enable_offload_kvcache",
    "enable_dp_attention",
    "enable_flexkv",
    "enable_hisparse",
    "enable_kv_cache_sharding",
    "enable_lmcache",
    "enable_lora",
    "enable_multi_layer_eagle",
    "enable_pd_role_switch",
    "enable_unified_cache_external_linker",
    "hicache_storage_backend",
)
_SET_BY = {"tp_size": "ranks"} | dict.fromkeys(
    ("speculative_algorithm", "speculative_num_steps", "speculative_num_draft_tokens"), "engine.draft_tokens"
)
_OTHER_PARALLELISM = ("attn_cp_size", "attn_dp_size", "dcp_size", "dwdp_size", "moe_dp_size", "nnodes")


def check_settings(config: Config) -> None:
    options = options_of(config)
    for scope in options.args.__struct_fields__:
        for name, value in getattr(options.args, scope).items():
            _check_argument(f"sglang.args.{scope}.{name}", name, value)
        for name, value in getattr(options.env, scope).items():
            _check_variable(f"sglang.env.{scope}.{name}", name, value)
    ends = {
        options.args.of(role).get("disaggregation_transfer_backend", "mooncake")
        for role in ("prefill", "decode")
    }
    if not config.workers.colocated and (len(ends) > 1 or backend(config) not in ("mooncake", "nixl")):
        raise InputError(
            "sglang.args: `disaggregation_transfer_backend` must be mooncake or nixl, "
            "and the same for both roles"
        )


@cache
def _argument_types() -> dict[str, Any]:
    return {field.name: field.type for field in msgspec.structs.fields(ServerArgs)}


def _check_argument(key: str, name: str, value: Any) -> None:
    if name in FIXED:
        hint = _SET_BY.get(name, "")
        raise InputError(f"{key}: the simulator sets this argument itself{hint and f', from `{hint}`'}")
    switched_on = value and (name in _NOT_SIMULATED or name.startswith("speculative_"))
    if switched_on or (name in _OTHER_PARALLELISM and value != 1):
        raise InputError(f"{key}: kvrig has no stand-in for what this needs (see docs/sglang.md)")
    _check_known(key, name, _argument_types())
    try:
        msgspec.convert(value, _argument_types()[name])
    except msgspec.ValidationError as error:
        raise InputError(f"{key}: {error}") from None


def _check_variable(key: str, name: str, value: Any) -> None:
    variables = {known: field for known, field in vars(type(envs)).items() if isinstance(field, EnvField)}
    _check_known(key, name, variables)
    if name in READ_AT_IMPORT and name.removeprefix("SGLANG_") not in SCHEDULER_CONSTANTS:
        raise InputError(f"{key}: SGLang reads this once, on import, so a config cannot set it")
    try:
        variables[name].parse(as_variable(value))
    except ValueError as error:
        raise InputError(f"{key}: {error}") from None


def _check_known(key: str, name: str, known: Collection[str]) -> None:
    if name not in known:
        nearest = difflib.get_close_matches(name, known, n=1, cutoff=0)[0]
        raise InputError(f"{key}: SGLang has no such setting; did you mean `{nearest}`?")
