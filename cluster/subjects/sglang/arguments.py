"""Turns a config into one worker's server arguments and environment variables."""

import json
from math import lcm
from pathlib import Path
from typing import Any

from cluster.model.describe import describe
from cluster.protocol.config import Config
from cluster.protocol.ids import Role
from cluster.protocol.layout import Layout
from cluster.subjects.sglang.installed import OFFLINE
from cluster.subjects.sglang.options import options_of

# SGLang refuses or shortens a request that comes this close to the size of its pool.
_SPARE_PAGES, _SPARE_TOKENS = 3, 6

FIXED: dict[str, Any] = {
    "model_path": str(Path(__file__).parent / "model"),
    "skip_tokenizer_init": True,
    "device": "cpu",
    "host": "127.0.0.1",
    "attention_backend": "triton",  # never built, but it allows every KV layout
    "sampling_backend": "pytorch",
    "grammar_backend": "none",
    "disable_cuda_graph": True,
    "mem_fraction_static": 0.9,
    "random_seed": 0,
    "tp_size": 1,
    "pp_size": 1,
    "dp_size": 1,
    "speculative_algorithm": None,
    "speculative_draft_model_path": None,
    "speculative_eagle_topk": None,
    "speculative_num_steps": None,
    "speculative_num_draft_tokens": None,
    "disaggregation_mode": None,
    "disaggregation_bootstrap_port": None,
    "json_model_override_args": None,
}
"""The simulator sets these, so a config cannot."""

_VARIABLES = {
    "SGLANG_ENABLE_WAR_BARRIER": True,  # as on a GPU
    # Each is an HTTP call, and the router is the first to learn of a dead peer anyway.
    "SGLANG_DISAGGREGATION_HEARTBEAT_INTERVAL": 150,
}


# DeepSeek-V3's keys, by which SGLang knows an MLA model.
_MLA = {
    "architectures": ["DeepseekV3ForCausalLM"],
    "kv_lora_rank": 8,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 8,
    "v_head_dim": 8,
}


def is_hybrid(config: Config) -> bool:
    return any(group.window for group in describe(config).layout.groups)


def slices_heads(config: Config) -> bool:
    """Whether a transfer cuts pages by KV head: between unequal ranks, unless they hold latents."""
    return len(set(config.rank_counts.values())) > 1 and not describe(config).layout.latent


def has_silent_ranks(config: Config) -> bool:
    """Whether some of prefill's ranks send nothing, since another has the same latents."""
    ranks = config.rank_counts
    return ranks.get("prefill", 1) > ranks.get("decode", 1) and describe(config).layout.latent


def sizes(config: Config, role: Role) -> dict[str, Any]:
    """From `engine`. SGLang's defaults for these suit a pool thousands of times as large."""
    engine = config.engine
    size = engine.block_size
    ahead = 2 * (engine.draft_tokens + 1) if engine.draft_tokens else 0  # slots that SGLang keeps for drafts
    spare = max(_SPARE_PAGES, -(-_SPARE_TOKENS // size)) + -(-ahead // size)
    found = {
        "page_size": size,
        "max_total_tokens": (engine.blocks + spare) * size,
        "max_running_requests": engine.max_seqs,
        "chunked_prefill_size": -(-engine.max_batched_tokens // size) * size,
    }
    return found | ({"num_reserved_decode_tokens": max(1, ahead)} if role == "decode" else {})


def choices(config: Config, role: Role) -> dict[str, Any]:
    """The arguments that are not sizes, and differ from SGLang's defaults: what a finding needs."""
    own = options_of(config).args.of(role)
    found: dict[str, Any] = {}
    if config.engine.steps_in_flight == 1:
        found["disable_overlap_schedule"] = True
    if role == "decode":
        # On a decode worker SGLang has no host tier for a window pool.
        window_pool = is_hybrid(config) and not own.get("disable_hybrid_swa_memory")
        takes_tier = own.get("disaggregation_decode_enable_radix_cache") and not window_pool
    else:
        takes_tier = not own.get("disable_radix_cache", not config.engine.prefix_cache)
        found |= {} if config.engine.prefix_cache else {"disable_radix_cache": True}
    if config.offload.blocks and takes_tier:
        found["enable_hierarchical_cache"] = True
    return found | own


def drafter(config: Config) -> dict[str, Any]:
    """EAGLE with one chain of drafts. For an MLA model SGLang makes that DeepSeek's MTP."""
    if not (drafts := config.engine.draft_tokens):
        return {}
    return {
        "speculative_algorithm": "EAGLE",
        "speculative_eagle_topk": 1,
        "speculative_num_steps": drafts,
        "speculative_num_draft_tokens": drafts + 1,
    }


def server_arguments(config: Config, layout: Layout, role: Role, bootstrap_port: int) -> dict[str, Any]:
    arguments = FIXED | sizes(config, role) | choices(config, role) | drafter(config)
    if config.offload.blocks and arguments.get("enable_hierarchical_cache"):
        tokens = config.offload.blocks * config.engine.block_size
        arguments.setdefault("hicache_ratio", tokens / arguments["max_total_tokens"])
    arguments.setdefault(
        "context_length", min(layout.max_context + _SPARE_TOKENS, arguments["max_total_tokens"])
    )
    return arguments | {
        "tp_size": config.ranks.of(role),
        "disaggregation_mode": "null" if role == "colocated" else role,
        "disaggregation_bootstrap_port": bootstrap_port,
        "json_model_override_args": json.dumps(model_shape(config, layout)),
    }


def backend(config: Config) -> str:
    return str(options_of(config).args.of("prefill").get("disaggregation_transfer_backend", "mooncake"))


def allocates_late(config: Config) -> bool:
    return (
        options_of(config).args.of("prefill").get("disaggregation_decode_allocation_policy")
        == "prefill_complete"
    )


def is_optimistic(config: Config) -> bool:
    """Whether prefill computes a prompt before decode has pages for it."""
    own = options_of(config).args.of("prefill")
    return allocates_late(config) or bool(own.get("optimistic_prefill_attempts"))


def needs(config: Config, role: Role) -> list[str]:
    """The settings of a role that are not SGLang's defaults, as `role.name=value`."""
    settings = choices(config, role) | options_of(config).env.of(role)
    return [f"{role}.{name}={value}" for name, value in settings.items()]


def environment(config: Config, role: Role) -> dict[str, str]:
    values = OFFLINE | _VARIABLES | options_of(config).env.of(role)
    return {name: as_variable(value) for name, value in values.items()}


def as_variable(value: object) -> str:
    return str(int(value) if isinstance(value, bool) else value)


def model_shape(config: Config, layout: Layout) -> dict[str, Any]:
    """A layer for each group, in their order, and the fewest heads that split as the model's do."""
    shape: dict[str, Any] = {"num_hidden_layers": len(layout.groups)}
    if config.has_ranks:
        shape |= {
            "num_attention_heads": lcm(*config.rank_counts.values()),
            "num_key_value_heads": layout.slices,
        }
    if window := max(group.window for group in layout.groups):
        pattern = [int(bool(group.window)) for group in layout.groups]
        shape |= {"is_hybrid_swa": True, "hybrid_layer_pattern": pattern, "sliding_window": window}
    return shape | (_MLA if layout.latent else {})
