"""Adds a model's layers up into its `ModelShape`."""

import re
from collections import Counter
from typing import Any

from msgspec.structs import replace

from cluster.model.shape.feed_forward import feed_forward
from cluster.model.shape.keys import Keys
from cluster.model.shape.layers import attention, layer_kinds, recurrence
from cluster.model.shape.quantisation import Precision, Quantisation
from cluster.protocol.shape import AttentionLayers, ModelShape, Weights
from cluster.protocol.tags import MAX_POSITIONS


def read_shape(raw: dict[str, Any], eight_bit_kv: bool = False) -> ModelShape:
    """Raises `ValueError` with the cause; the caller names the file."""
    try:
        return _shape(Keys(raw), eight_bit_kv)
    except (TypeError, LookupError, AttributeError, ArithmeticError, re.error) as error:
        raise ValueError(f"a value is not of the kind that transformers writes ({error!r})") from None


def longest_context(raw: dict[str, Any]) -> int:
    """Rope scaling lengthens the context, whether or not `max_position_embeddings` says so already."""
    keys = Keys(raw)
    stated = keys.number("max_position_embeddings", 0) or MAX_POSITIONS
    scaling = keys.get("rope_scaling") or {}
    kind, factor = scaling.get("rope_type", scaling.get("type")), scaling.get("factor") or 1
    if kind == "yarn":
        stated = max(stated, (scaling.get("original_max_position_embeddings") or stated) * factor)
    elif kind in ("linear", "dynamic") and not keys.family.startswith("gemma3"):
        stated *= factor
    return int(min(stated, MAX_POSITIONS))


def _shape(keys: Keys, eight_bit_kv: bool) -> ModelShape:
    if keys.get("is_encoder_decoder") or "bert" in keys.family:
        raise ValueError(f"model_type {keys.family} is not a causal language model")
    if keys.get("compress_ratios") or keys.get("block_configs"):
        raise ValueError(f"what the layers of {keys.family} keep for each token is not known to kvrig")
    hidden, vocab_size, kinds = keys.number("hidden_size"), keys.number("vocab_size"), layer_kinds(keys)
    quantisation = Quantisation(keys.get("quantization_config") or {})
    value_bytes = 1 if eight_bit_kv or quantisation.eight_bit_kv else 2
    # Later layers read an earlier one's KV; a layer that attends to an image keeps none for the text.
    own_kv = set(range(len(kinds) - keys.number("num_kv_shared_layers", 0)))
    own_kv -= set(keys.get("cross_attention_layers") or ())
    kept: Counter[AttentionLayers] = Counter()
    dense, routed = Counter[Precision](), Counter[Precision]()  # parameters
    routed_layers = state_bytes = 0
    for layer, parts in enumerate(kinds):
        modules = feed_forward(keys, layer, parts)
        if parts & {"full", "window"}:
            kv, projections = attention(keys, layer, "window" in parts, value_bytes)
            kept[kv] += layer in own_kv
            modules += projections
        if "recurrent" in parts:
            state = recurrence(keys)
            state_bytes += state.state_bytes
            modules += state.modules
        for module in modules:
            (routed if module.routed else dense)[quantisation.of(module, layer)] += module.parameters
        routed_layers += any(module.routed for module in modules)
    if not state_bytes and not any(kv.token_bytes * count for kv, count in kept.items()):
        raise ValueError("none of its layers keeps KV or a state")
    experts = keys.number("num_experts") if routed else 0
    top_k = min(keys.number("num_experts_per_tok", 2) or 1, experts)
    active = dense + Counter({precision: count * top_k // experts for precision, count in routed.items()})
    table = vocab_size * hidden
    return ModelShape(
        layers=len(kinds),
        hidden=hidden,
        heads=keys.number("num_attention_heads") if kept else 0,
        vocab_size=vocab_size,
        max_context=longest_context(keys.values),
        attention=tuple(replace(kv, count=count) for kv, count in kept.items() if count),
        state_bytes=state_bytes,
        dense=_weights(dense),
        head=_weights({quantisation.of_head(): table}),
        embedding=Weights() if keys.get("tie_word_embeddings") else _weights({Precision(): table}),
        routed=_weights(routed),
        routed_layers=routed_layers,
        experts=experts,
        top_k=top_k,
        eight_bit_math=2 * sum(n for each, n in active.items() if each.eight_bit_math) > active.total(),
        unknown_keys=tuple(keys.unknown_sizes()),
        unknown_modules=tuple(quantisation.unmatched(len(kinds))),
    )


def _weights(parameters: dict[Precision, int]) -> Weights:
    bits = sum(precision.bits * count for precision, count in parameters.items())
    return Weights(sum(parameters.values()), round(bits / 8))
