"""Tells the kind of each layer, from whichever pattern a family writes, and what that kind keeps."""

from typing import NamedTuple

from cluster.model.shape.keys import Keys
from cluster.model.shape.modules import Module, block
from cluster.protocol.shape import AttentionLayers

_MOST_LAYERS = 4096
_STATE_BYTES = 2

# By the parts that each name has.
_KINDS = {
    "full": ("full_attention", "attention", "global", "indexed_attention", "deepseek_sparse_attention", "*"),
    "window": ("sliding_attention", "chunked_attention", "local"),
    "recurrent": ("linear_attention", "mamba", "recurrent", "conv", "M"),
    "full recurrent": ("hybrid",),
    "window recurrent": ("hybrid_sliding",),
    "mlp": ("mlp", "-"),
    "moe": ("moe", "E"),
}
_PARTS = {name: frozenset(parts.split()) for parts, names in _KINDS.items() for name in names}


class Recurrence(NamedTuple):
    state_bytes: int
    modules: list[Module]


def layer_kinds(keys: Keys) -> list[frozenset[str]]:
    """Each layer's parts: `full`, `window`, `recurrent`, or for a layer with no mixer, `mlp` or `moe`."""
    names = keys.get("layer_types") or keys.get("hybrid_override_pattern")
    count = keys.number("num_hidden_layers", len(names) if names else None)
    if not 1 <= count <= _MOST_LAYERS:
        raise ValueError(f"num_hidden_layers must be from 1 to {_MOST_LAYERS}, not {count}")
    if names and len(names) < count:
        raise ValueError(f"layer_types has {len(names)} entries for {count} layers")
    names = names or keys.get("block_types") or [_kind_by_rule(keys, layer) for layer in range(count)]
    if unknown := sorted(set(map(str, names)) - _PARTS.keys()):
        raise ValueError(f"what a {unknown[0]:.40} layer keeps for each token is not known to kvrig")
    return [_PARTS[names[layer % len(names)]] for layer in range(count)]


def _kind_by_rule(keys: Keys, layer: int) -> str:
    if not _attends(keys, layer):
        return "recurrent"
    if not keys.get("sliding_window") or keys.get("use_sliding_window") is False:
        return "global"
    if isinstance(pattern := keys.get("sliding_window_pattern"), str) and pattern:
        return "local" if pattern[layer % len(pattern)] == "L" else "global"
    if period := keys.number("sliding_window_pattern", 0):
        return "local" if (layer + 1) % period else "global"
    if keys.get("hybrid_layer_pattern"):
        return "local" if keys.number("hybrid_layer_pattern", 0, layer) else "global"
    first = keys.number("max_window_layers", 0) if keys.family != "qwen3_moe" else 0
    return "local" if layer >= first else "global"


def _attends(keys: Keys, layer: int) -> bool:
    if (indices := keys.get("attn_layer_indices")) is not None:
        return layer in indices
    if linear := keys.get("linear_attn_config"):
        return layer + 1 in linear["full_attn_layers"]
    if keys.get("attn_type_list"):
        return bool(keys.number("attn_type_list", 0, layer))
    if period := keys.number("attn_layer_period", 0):
        return layer % period == keys.number("attn_layer_offset", 0)
    interval = keys.number("full_attention_interval", 1)
    return bool(interval) and (layer + 1) % interval == 0


def attention(
    keys: Keys, layer: int, windowed: bool, value_bytes: int
) -> tuple[AttentionLayers, list[Module]]:
    """One layer's KV, and its projections."""
    hidden = keys.number("hidden_size")
    heads = _own(keys, "num_attention_heads", windowed, keys.number("num_attention_heads", layer=layer))
    if latent := keys.number("kv_lora_rank", 0):
        rope, plain, value = map(keys.number, ("qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim"))
        key, query_rank = plain + rope, keys.number("q_lora_rank", 0)
        index_bytes, indexer = _indexer(keys, layer)
        kv_heads, head_bytes = 1, (latent + rope) * value_bytes + index_bytes
        matrices = {
            "q_a_proj": hidden * query_rank,
            "q_b_proj" if query_rank else "q_proj": (query_rank or hidden) * heads * key,
            "kv_a_proj_with_mqa": hidden * (latent + rope),
            "kv_b_proj": latent * heads * (plain + value),
            "indexer": indexer,
        }
    else:
        key = _own(keys, "head_dim", windowed, keys.number("head_dim", 0) or hidden // heads)
        value = _own(keys, "v_head_dim", windowed, keys.number("v_head_dim", key))
        kv_heads = _own(keys, "num_key_value_heads", windowed, _kv_heads(keys, layer, heads))
        head_bytes = (key + value) * value_bytes
        keys_are_values = keys.get("attention_k_eq_v") and not windowed  # vLLM still caches both
        matrices = {
            "q_proj": hidden * heads * key,
            "k_proj": hidden * kv_heads * key,
            "v_proj": 0 if keys_are_values else hidden * kv_heads * value,
        }
    if keys.get("attn_output_gate"):
        matrices["q_proj"] = matrices.get("q_proj", 0) + hidden * heads * value
    kept = AttentionLayers(
        count=1,
        window=keys.number("sliding_window") if windowed else 0,
        kv_heads=kv_heads,
        head_bytes=head_bytes,
        pair_flops=2 * heads * (key + value),
        latent=bool(latent),
    )
    return kept, block("self_attn", **matrices, o_proj=heads * value * hidden)


def _own(keys: Keys, name: str, windowed: bool, common: int) -> int:
    """Window layers, or the others, may have a value of their own."""
    return keys.number(f"{'swa' if windowed else 'global'}_{name}", 0) or common


def _kv_heads(keys: Keys, layer: int, heads: int) -> int:
    if keys.get("multi_query") and not keys.get("new_decoder_architecture"):
        return 1
    return keys.number("num_key_value_heads", 0, layer) or heads


def _indexer(keys: Keys, layer: int) -> tuple[int, int]:
    """Sparse attention's bytes for a token (8 bits a value, and a scale), and its parameters."""
    size, heads = keys.number("index_head_dim", 0), keys.number("index_n_heads", 0)
    kinds, hidden = keys.get("indexer_types"), keys.number("hidden_size")
    if not size or (kinds and kinds[layer] == "shared"):
        return 0, 0
    return size + 4, keys.number("q_lora_rank", hidden) * heads * size + hidden * (size + heads)


def recurrence(keys: Keys) -> Recurrence:
    """One layer's state for one request: a matrix for each channel or head, and a convolution's inputs."""
    hidden, past = keys.number("hidden_size"), keys.number("mamba_d_conv", 4) - 1
    if state := keys.number("mamba_d_state", 0):
        inner = (
            keys.number("mamba_d_ssm", 0)
            or keys.number("mamba_num_heads", 0) * keys.number("mamba_head_dim", 0)
            or keys.number("mamba_expand", 2) * hidden
        )
        matrices, convolved = inner * state, inner + 2 * keys.number("mamba_n_groups", 0) * state
        # The first Mamba projects its step size and matrices from the inner width.
        own = inner * (hidden // 8 + 3 * state) if convolved == inner else 0
        modules = block("mamba", in_proj=hidden * (inner + convolved), x_proj=own, out_proj=hidden * inner)
    elif heads := keys.number("linear_num_value_heads", 0):  # a gated delta net
        key, value = keys.number("linear_key_head_dim"), keys.number("linear_value_head_dim")
        matrices, convolved = (
            heads * key * value,
            2 * keys.number("linear_num_key_heads") * key + heads * value,
        )
        out = hidden * heads * value
        modules = block("linear_attn", in_proj_qkv=hidden * convolved, in_proj_z=out, out_proj=out)
    elif keys.family.startswith(("minimax", "kimi")):  # linear attention
        linear = keys.get("linear_attn_config") or {}
        heads = linear.get("num_heads") or keys.number("num_attention_heads")
        size = linear.get("head_dim") or keys.number("linear_head_dim", 0) or keys.number("head_dim", 128)
        matrices, convolved, each = heads * size * size, 0, hidden * heads * size
        gate = 0 if linear else each
        modules = block("self_attn", q_proj=each, k_proj=each, v_proj=each, o_proj=each, output_gate=gate)
    else:  # a short convolution, or a vector that decays
        matrices = convolved = keys.number("lru_width", hidden)
        modules = block("conv", in_proj=3 * hidden * convolved, out_proj=hidden * convolved)
    matrix_bytes = 4 if keys.get("mamba_ssm_dtype") == "float32" else _STATE_BYTES
    return Recurrence(matrices * matrix_bytes + convolved * past * _STATE_BYTES, modules)
