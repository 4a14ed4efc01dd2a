"""Which of `vllm.args` reach the engine, which change nothing that kvrig runs, and which are refused."""

import argparse
import json
import re
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any, NamedTuple, NoReturn

from cluster.protocol.config import Config
from cluster.protocol.errors import InputError
from cluster.protocol.ids import Role
from cluster.subjects.vllm.serve_args import ENGINE_KEYS, Args, args_of
from cluster.subjects.vllm.serve_line import flags

REFUSED = {
    "give `speculative_config` instead": "spec_method spec_model spec_tokens",
    "set `engine.blocks`": "kv_cache_memory_bytes",
    "name the connector in `kv_transfer_config`": "kv_offloading_size kv_offloading_backend",
    "put that file's keys in `vllm.args`": "config",
    "kvrig's own worker and model take that place": """
        worker_cls worker_extension_cls model_class_overrides model_impl hf_config_path config_format
        VLLM_USE_V2_MODEL_RUNNER
        """,
    "give `model` a folder with that revision's config.json": "revision",
    "set `transfer.lease_s`, by which kvrig also judges how long a wait may be": (
        "VLLM_MOONCAKE_ABORT_REQUEST_TIMEOUT"
    ),
    "kvrig's checks follow only vLLM's usual way": """
        VLLM_MLA_DISABLE VLLM_PP_LAYER_PARTITION VLLM_DISABLE_REQUEST_ID_RANDOMIZATION
        VLLM_ROCM_SHUFFLE_KV_CACHE_LAYOUT
        """,
    "the tag model only generates": "runner convert pooler_config diffusion_config",
    "kvrig checks no memory that it adds or shares": """
        enable_extensible_kv_cache kv_sharing_fast_prefill use_replayssm replayssm_buffer_len
        ec_transfer_config ec_manager_config
        """,
}
"""By the reason. An argument that is in none of this module's tables is refused too."""

_PASSED_GROUPS = ("CacheConfig", "SchedulerConfig")
_PASSED = """
    block_size prefix_match_unit kv_cache_dtype
    dtype max_model_len disable_sliding_window hf_overrides kv_events_config served_model_name seed
    data_parallel_size enable_expert_parallel pipeline_parallel_size decode_context_parallel_size
    prefill_context_parallel_size cp_kv_cache_interleave_size dcp_kv_cache_interleave_size speculative_config
    kv_cache_metrics kv_cache_metrics_sample
    VLLM_KV_CACHE_LAYOUT VLLM_SSM_CONV_STATE_LAYOUT VLLM_KV_OFFLOAD_MAX_BATCH_DESCRIPTORS
    VLLM_MOONCAKE_LOAD_RECV_THREADS VLLM_MOONCAKE_STORE_SELECTIVE_LEASE
    """
_CONVERTED = ("max_model_len", "served_model_name")  # from such as `32k`, `auto` or a name that is a number
_IDLE_GROUPS = """
    Frontend LoadConfig MambaConfig StructuredOutputsConfig OffloadConfig MultiModalConfig LoRAConfig
    LoggingConfig ObservabilityConfig CompilationConfig KernelConfig AttentionConfig
    """
_IDLE = re.compile(
    r"""[A-Z][A-Z0-9_]*
    | (gpu|device)_memory_utilization | max_num_queued_\w+ | stream_interval
    | headless | api_server_count | grpc | shutdown_timeout | \w*log_\w+ | aggregate_engine_logging
    | \w*tokenizer\w* | trust_remote_code | code_revision | hf_token | \w*generation_config
    | \w*logprobs\w* | allowed_\w+ | reasoning_config | structured_outputs_config | renderer_num_workers
    | \w*quantization\w* | enforce_eager | compilation_config | kernel_config | optimization_level
    | performance_mode | profiler_config | watchdog_config | \w+_backend | enable_cumem_allocator
    | \w*sleep_\w+ | disable_custom_all_reduce | max_parallel_loading_workers
    | master_\w+ | nnodes | node_rank | numa_\w+ | device_ids | \w+_timeout_seconds
    | data_parallel_(?!size$)\w+ | (?!enable_expert_parallel)\w*expert_\w+ | \w*eplb\w*
    | \w*dbo\w* | ubatch_size
    | enable_ep_weight_filter | disable_nccl_for_dp_synchronization""",
    re.VERBOSE,
)
"""They are for weights, kernels, the HTTP server, or where processes run."""


class SortedArgs(NamedTuple):
    passed: Args  # as vLLM's parser gives them, unless that is an object
    env: dict[str, str]
    idle: list[str]


def sorted_args(config: Config, role: Role) -> SortedArgs:
    """Import vLLM first. Raises `InputError` for one that vLLM or kvrig refuses."""
    try:
        return _sorted(json.dumps(args_of(config, role), default=str))
    except ValueError as error:
        raise InputError(f"vllm.args, for {role}: {error}") from None


@cache
def _sorted(as_json: str) -> SortedArgs:
    found = SortedArgs({}, {}, [])
    for name, value in json.loads(as_json).items():
        reason = next((reason for reason, names in REFUSED.items() if name in names.split()), "")
        if reason:
            raise ValueError(f"kvrig cannot honour `{name}`: {reason}")
        if name.isupper() and name in _PASSED.split():
            found.env[name] = str(value)
            continue
        # The parser takes a second to build, and the engine checks these itself.
        is_plain = name in _PASSED.split() and name not in _CONVERTED
        is_plain |= name == "max_model_len" and type(value) is int
        group, typed = ("", value) if is_plain or name.isupper() else _parsed(name, value)
        if _IDLE.fullmatch(name) or group in _IDLE_GROUPS.split():
            found.idle.append(name)
        elif not (group in _PASSED_GROUPS or name in _PASSED.split()):
            raise ValueError(f"kvrig cannot honour `{name}`: it is not known what that does to KV")
        elif name not in ENGINE_KEYS:
            found.passed[name] = typed if isinstance(typed, int | float | str | list | None) else value
    return found


def _parsed(name: str, value: Any) -> tuple[str, Any]:
    """The title of its group in `vllm serve --help`, and its value."""
    parser = _parser()
    titles = {each.dest: group.title for group in parser._action_groups for each in group._group_actions}
    if name not in titles:
        raise ValueError(f"`vllm serve` has no argument `{name}`")
    if value is False and parser.get_default(name) is False:  # it may have no flag that says so
        return titles[name], False
    parsed = parser.parse_args(list(flags({name: value})))
    if parsed.model_tag is not None:
        raise ValueError(f"`{name}` does not take {parsed.model_tag!r}; a model's name goes before the flags")
    return titles[name], getattr(parsed, name)


@cache
def _parser() -> Any:
    def refuse(message: str) -> NoReturn:
        raise ValueError(message)

    home = "common" if find_spec("vllm.entrypoints.common") else "launchers"  # it moved in 0.33
    parser: argparse.ArgumentParser = import_module("vllm.utils.argparse_utils").FlexibleArgumentParser()
    vars(parser)["error"] = refuse
    return import_module(f"vllm.entrypoints.{home}.cli_args").make_arg_parser(parser)
