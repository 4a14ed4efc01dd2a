"""A real model's config.json, made as small as it can be while its KV cache specs keep their relations."""

import json
import mmap
from collections import Counter
from functools import cache
from typing import Any

from cluster.model.files import description_folder, read_json
from cluster.model.shape.keys import Keys
from cluster.model.shape.layers import layer_kinds
from cluster.model.shape.quantisation import Quantisation
from cluster.model.shape.read import longest_context, read_shape
from cluster.protocol.config import BUILTIN_MODELS, Config
from cluster.protocol.errors import InputError
from cluster.protocol.tokens import ALPHABET
from cluster.subjects.groups import groups_of
from cluster.subjects.vllm.installed import installed_release
from cluster.subjects.vllm.model.shape import HEAD_SIZE, LAYERS_PER_GROUP, page_bytes
from cluster.subjects.vllm.options import options_of
from cluster.subjects.vllm.serve_args import args_of

_LEAST_DEPTH = 11  # so that layer 10 sorts before layer 2, as text
_HYBRID_HEAD_SIZE = 64  # a state must fit one page of attention's, or vLLM raises the block size

_WIDTHS = {
    **dict.fromkeys(
        ["head_dim", "v_head_dim", "qk_nope_head_dim", "qk_rope_head_dim", "kv_lora_rank"], HEAD_SIZE
    ),
    "qk_head_dim": 2 * HEAD_SIZE,
    "index_head_dim": 16,
    "rotary_dim": HEAD_SIZE // 2,
    # With these, one channel's past inputs make a 64-bit word, and so does one head's state.
    **dict.fromkeys(["linear_conv_kernel_dim", "mamba_d_conv", "conv_kernel"], 5),
    **dict.fromkeys(["linear_key_head_dim", "linear_value_head_dim", "mamba_d_state", "ssm_state_size"], 2),
    "mamba_head_dim": 2,
    # Some classes make each weight once before they drop it. Up to 64 ranks divide these.
    **dict.fromkeys(["intermediate_size", "moe_intermediate_size"], 64),
}
_TINY = {"hidden_size": 64, "intermediate_size": 16, "num_attention_heads": 4, "dtype": "bfloat16"}
_TINY |= {"vocab_size": ALPHABET + 1, "max_position_embeddings": 8192}
_MLA = _TINY | {
    key: _WIDTHS[key] for key in ("v_head_dim", "qk_nope_head_dim", "qk_rope_head_dim", "kv_lora_rank")
}
_MLA |= {"num_key_value_heads": 4, "q_lora_rank": 8, "num_hidden_layers": 2, "first_k_dense_replace": 99}
TINY_MODELS: dict[str, dict[str, Any]] = {
    "tiny-mla": _MLA | {"architectures": ["DeepseekV3ForCausalLM"], "model_type": "deepseek_v3"},
    "tiny-sparse-mla": _MLA
    | {"architectures": ["DeepseekV32ForCausalLM"], "model_type": "deepseek_v32"}
    | {"index_head_dim": 16, "index_n_heads": 4, "index_topk": 2048},
    "tiny-linear": _TINY
    | {"architectures": ["Qwen3NextForCausalLM"], "model_type": "qwen3_next", "num_experts": 4}
    | {"num_experts_per_tok": 2, "moe_intermediate_size": 64, "shared_expert_intermediate_size": 16}
    | {"layer_types": ["linear_attention", "linear_attention", "full_attention"] * 2, "num_hidden_layers": 6}
    | {"num_key_value_heads": 2, "head_dim": 16, "linear_num_key_heads": 4, "linear_num_value_heads": 4}
    | {key: size for key, size in _WIDTHS.items() if key.startswith("linear")},
}
"""The built-in models that only a real engine's own classes can build."""


def has_real_layers(config: Config) -> bool:
    """Otherwise each of its groups is two small layers of plain attention, or of Mamba-2."""
    if config.model in BUILTIN_MODELS:
        return config.model in TINY_MODELS
    plain = config.groups is not None or config.capture_experts or options_of(config).mixed_precision
    return not plain and installed_release() >= 36


def hf_overrides(config: Config) -> dict[str, Any]:
    overrides: dict[str, Any] = args_of(config, next(iter(config.rank_counts))).get("hf_overrides", {})
    return overrides


def hf_config_of(config: Config) -> dict[str, Any]:
    return _narrowed(config.model, json.dumps(hf_overrides(config)))


def context_of(config: Config) -> int:
    return longest_context(hf_config_of(config))


def own_dtype(config: Config) -> str:
    """What `dtype: auto` means."""
    raw = hf_config_of(config) if has_real_layers(config) else {}
    return str(raw.get("dtype") or raw.get("torch_dtype") or _TINY["dtype"])


def keeps_fp8_kv(config: Config) -> bool:
    """vLLM takes that from a checkpoint's quantisation."""
    return Quantisation(_raw(config.model).get("quantization_config") or {}).eight_bit_kv


def block_bytes(config: Config) -> int:
    """Of one block, with every head of every layer of its group."""
    size, groups = config.engine.block_size, len(groups_of(config))
    if not has_real_layers(config):
        depth = hf_overrides(config).get("num_hidden_layers", groups * LAYERS_PER_GROUP)
        return max(1, depth // groups) * page_bytes(size) // LAYERS_PER_GROUP
    return size * min(layers.token_bytes for layers in read_shape(hf_config_of(config)).attention)


def offload_bytes(config: Config, blocks: int) -> int:
    """For that many blocks in `OffloadingConnector`'s tier, which gives each a whole number of pages."""
    return blocks * -(-block_bytes(config) // mmap.PAGESIZE) * mmap.PAGESIZE


def _raw(model: str) -> dict[str, Any]:
    return TINY_MODELS.get(model) or read_json(description_folder(model) / "config.json")


@cache
def _narrowed(model: str, overrides_json: str) -> dict[str, Any]:
    raw, overrides = _raw(model), json.loads(overrides_json)
    if "text_config" in raw:
        names = [
            name.replace("ForConditionalGeneration", "ForCausalLM") for name in raw.get("architectures", ())
        ]
        raw = {"architectures": names} | raw["text_config"]
    if not raw.get("architectures"):
        raise InputError(f"model {model}: its config.json names no `architectures`")
    kinds = layer_kinds(Keys(raw))
    depth = overrides.get("num_hidden_layers") or _depth(kinds)
    small = {
        key: (value * depth)[:depth]
        if isinstance(value, list | str) and _is_by_layer(key, value, kinds)
        else value
        for key, value in raw.items()
        if key not in ("auto_map", "quantization_config") and not key.endswith("_token_id")
    }
    if model not in TINY_MODELS:
        small |= {key: size for key, size in _WIDTHS.items() if raw.get(key)}
        is_hybrid = any("recurrent" in each for each in kinds)
        if not raw.get("kv_lora_rank"):
            small["head_dim"] = _HYBRID_HEAD_SIZE if is_hybrid else HEAD_SIZE
        if not is_hybrid:  # whose states' sizes may follow from it
            small["hidden_size"] = Keys(raw).number("num_attention_heads") * HEAD_SIZE
    tokens = {
        "vocab_size": ALPHABET + 1,
        **dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"], 0),
    }
    return {**small, **tokens, **overrides, "num_hidden_layers": depth}


def _is_by_layer(key: str, value: list[Any] | str, kinds: list[frozenset[str]]) -> bool:
    return (
        len(value) == len(kinds)
        and (key.endswith("pattern") or isinstance(value, list))
        and key != "architectures"
    )


def _depth(kinds: list[frozenset[str]]) -> int:
    """The first layers that have each kind in the whole model's proportion."""
    whole = Counter(kinds)
    for depth in range(_LEAST_DEPTH, len(kinds)):
        part = Counter(kinds[:depth])
        if all(part[kind] * len(kinds) == count * depth for kind, count in whole.items()):
            return depth
    return len(kinds)
