"""A `config.json` under one set of names, whichever family wrote it."""

import re
from typing import Any

_LARGEST = 1 << 31
_NESTED = ("text_config", "llm_config", "language_config", "attn_config", "ffn_config")

_SPELLINGS = {
    "hidden_size": ("n_embd", "d_model", "n_embed", "model_dim", "dim"),
    "num_hidden_layers": ("n_layer", "n_layers", "num_layers", "num_transformer_layers"),
    "num_attention_heads": ("n_head", "n_heads", "num_heads"),
    "num_key_value_heads": ("num_kv_heads", "n_head_kv", "kv_n_heads", "n_kv_heads", "multi_query_group_num"),
    "global_num_key_value_heads": ("num_global_key_value_heads",),
    "head_dim": ("attention_head_dim", "kv_channels"),
    "intermediate_size": ("ffn_dim", "n_inner", "ffn_hidden_size", "block_ff_dim"),
    "vocab_size": ("padded_vocab_size",),
    "max_position_embeddings": ("n_positions", "max_seq_len", "seq_length", "max_sequence_length", "n_ctx"),
    "sliding_window": ("attention_window_size", "sliding_window_size", "attention_chunk_size", "window_size"),
    "layer_types": ("layers_block_type", "attention_layers"),
    "num_experts": ("num_local_experts", "n_routed_experts", "moe_num_experts"),
    "num_experts_per_tok": (
        "experts_per_token", "num_experts_per_token", "moe_top_k", "moe_topk", "moe_k", "top_k_experts",
    ),
    "moe_intermediate_size": ("expert_intermediate_size", "expert_ffn_hidden_size"),
    "moe_latent_size": ("routed_expert_hidden_size",),
    "intermediate_size_mlp": ("dense_intermediate_size",),
    "n_shared_experts": ("num_shared_experts", "moe_num_shared_experts"),
    "shared_expert_intermediate_size": (
        "shared_intermediate_size", "moe_shared_expert_intermediate_size", "share_expert_dim",
    ),
    "first_k_dense_replace": ("moe_layer_start_index", "num_dense_layers"),
    "decoder_sparse_step": ("interleave_moe_layer_step", "expert_layer_period", "moe_layer_interval"),
    "attn_layer_indices": ("full_attn_idxs",),
    "mamba_d_state": ("ssm_state_size", "state_size"),
    "mamba_d_conv": ("conv_kernel", "conv1d_width", "conv_L_cache", "linear_conv_kernel_dim"),
    "mamba_expand": ("expand",),
    "mamba_n_groups": ("n_groups", "mamba_ngroups"),
    "mamba_ssm_dtype": ("mamba_ssm_cache_dtype",),
    "attn_output_gate": ("attention_output_gate", "mla_use_output_gate"),
    "rope_scaling": ("rope_parameters",),
    "quantization_config": ("compression_config",),
}  # fmt: skip

_LIKE_A_SIZE = re.compile(r"(^|_)(sizes?|dims?|heads?|layers?|experts?|rank|width|window|channels)(_|$)")
_NO_SIZE = re.compile(
    r"vision|visual|image|audio|video|projector|mtp|nextn|draft"  # parts that a text request does not run
    r"|rope|rotary|chunk_size|ngram|token_id|eps|ep_size|expert_group|block_size|_offset"
    r"|time_step|dt_rank|embed_proj"
    # These follow from keys that are read, or matter only beside them.
    r"|^(qk_head_dim|max_window_layers|mlp_only_layers|kda_layers|vocab_size_per_layer_input)$"
    r"|^(mamba_d_head|mamba_n_heads|mamba_num_heads|mamba_head_dim|moe_layer_freq|_?sliding_window_pattern)$"
)

_GEMMA = {"head_dim": 256, "tie_word_embeddings": True}
_GEMMA3 = _GEMMA | {
    "num_attention_heads": 8, "num_key_value_heads": 4, "vocab_size": 262_208,
    "max_position_embeddings": 131_072, "sliding_window": 4096, "sliding_window_pattern": 6,
}  # fmt: skip
_UNGATED = {"gated_mlp": False}
_GPT = _UNGATED | {"tie_word_embeddings": True}
_MAMBA = {"full_attention_interval": 0, "mixer_only": True}
_QWEN_NEXT = {"full_attention_interval": 4, "attn_output_gate": True}
_LLAMA4 = {"sliding_window_pattern": 4, "n_shared_experts": 1}

# What a family's code knows, and so its files may leave out.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": {"hidden_size": 4096, "num_hidden_layers": 32, "num_attention_heads": 32,
              "intermediate_size": 11_008, "vocab_size": 32_000},
    "mistral": {"num_key_value_heads": 8, "sliding_window": 4096, "num_attention_heads": 32},
    "qwen2": {"use_sliding_window": False, "max_window_layers": 28},
    "qwen3": {"use_sliding_window": False, "max_window_layers": 28, "head_dim": 128},
    "gemma": _GEMMA, "gemma2": _GEMMA | {"sliding_window_pattern": 2},
    "gemma3": _GEMMA3, "gemma3_text": _GEMMA3,
    "cohere": {"tie_word_embeddings": True},
    "cohere2": {"sliding_window_pattern": 4, "tie_word_embeddings": True},
    "gpt_oss": {"sliding_window_pattern": 2}, "olmo3": {"sliding_window_pattern": 4},
    "llama4": _LLAMA4, "llama4_text": _LLAMA4,
    "qwen3_next": _QWEN_NEXT, "qwen3_5_text": _QWEN_NEXT, "qwen3_5_moe_text": _QWEN_NEXT,
    "gpt2": _GPT, "opt": _GPT, "bloom": _GPT, "mpt": _GPT, "gpt_neo": _GPT, "starcoder2": _GPT,
    "falcon": _GPT | {"multi_query": True}, "gpt_bigcode": _GPT | {"multi_query": True},
    "gptj": _UNGATED, "gpt_neox": _UNGATED, "phi": _UNGATED, "codegen": _UNGATED, "nemotron": _UNGATED,
    "persimmon": _UNGATED, "arcee": _UNGATED, "apertus": _UNGATED,
    "nemotron_h": _UNGATED | {"mixer_only": True},
    "mamba": _MAMBA | {"tie_word_embeddings": True}, "mamba2": _MAMBA, "falcon_mamba": _MAMBA,
    "rwkv": _UNGATED | {"full_attention_interval": 0},
    "falcon_h1": {"block_types": ["hybrid"]},
    "bamba": {"full_attention_interval": 0},
}  # fmt: skip


class Keys:
    """A multimodal model is read as its language model. A bad or missing value is a `ValueError`."""

    def __init__(self, raw: dict[str, Any]) -> None:
        given = dict(raw)
        for name in _NESTED:
            if isinstance(inner := given.get(name), dict):
                given |= {key: value for key, value in inner.items() if value != ""}
        for name, others in _SPELLINGS.items():
            for other in others:
                if given.get(name) is None and given.get(other) is not None:
                    given[name] = given[other]
        self.family = str(given.get("model_type"))
        self.values = _DEFAULTS.get(self.family, {}) | given
        self._known = {*_NESTED, *_SPELLINGS, *(other for others in _SPELLINGS.values() for other in others)}

    def get(self, name: str) -> Any:
        self._known.add(name)
        return self.values.get(name)

    def number(self, name: str, default: int | None = None, layer: int = 0) -> int:
        """A few families have a list here, with a value for each layer."""
        value = self.get(name)
        if isinstance(value, list) and value:
            value = value[layer % len(value)]
        if value in (None, "auto"):
            if default is None:
                raise ValueError(f"it has no {name}, under that or any other known name")
            return default
        least = 1 if default is None else 0
        if (
            isinstance(value, bool)
            or not isinstance(value, int | float)
            or not least <= value <= _LARGEST
            or value % 1
        ):
            raise ValueError(f"{name} must be a whole number from {least} to {_LARGEST}, not {value!r:.40}")
        return int(value)

    def unknown_sizes(self) -> list[str]:
        """The keys that look like a size and that nothing has asked for, so the shape may be wrong."""
        unread = {name: value for name, value in self.values.items() if name not in self._known}
        for name, inner in list(unread.items()):
            if isinstance(inner, dict) and re.search("att|moe|mamba|ssm|layer", name):
                unread |= {f"{name}.{key}": value for key, value in inner.items()}
        return [
            name
            for name, value in unread.items()
            if _LIKE_A_SIZE.search(name.replace(".", "_"))
            and not _NO_SIZE.search(name)
            and any(type(each) is int and each > 0 for each in (value if type(value) is list else [value]))
        ]
