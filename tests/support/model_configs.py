"""The keys that set the sizes of some well-known models."""


def _model(family, layers, hidden, heads, kv_heads, width, vocabulary, **more):
    return {
        "model_type": family, "num_hidden_layers": layers, "hidden_size": hidden,
        "num_attention_heads": heads, "num_key_value_heads": kv_heads, "intermediate_size": width,
        "vocab_size": vocabulary, **more,
    }  # fmt: skip


LLAMA_70B = _model("llama", 80, 8192, 64, 8, 28_672, 128_256)
QWEN_SMALL = _model("qwen3", 28, 1024, 16, 8, 3072, 151_936, head_dim=128, tie_word_embeddings=True)
DEEPSEEK_V3 = _model(
    "deepseek_v3", 61, 7168, 128, 128, 18_432, 129_280,
    kv_lora_rank=512, q_lora_rank=1536, qk_rope_head_dim=64, qk_nope_head_dim=128, v_head_dim=128,
    n_routed_experts=256, n_shared_experts=1, num_experts_per_tok=8, moe_intermediate_size=2048,
    first_k_dense_replace=3, quantization_config={"quant_method": "fp8"},
)  # fmt: skip
GPT_OSS = _model(
    "gpt_oss", 36, 2880, 64, 8, 2880, 201_088,
    head_dim=64, sliding_window=128, layer_types=["sliding_attention", "full_attention"] * 18,
    num_local_experts=128, num_experts_per_tok=4, quantization_config={"quant_method": "mxfp4"},
)  # fmt: skip
DEEPSEEK_V3_2 = DEEPSEEK_V3 | {
    "model_type": "deepseek_v32", "index_head_dim": 128, "index_n_heads": 64, "index_topk": 2048,
}  # fmt: skip
QWEN3_NEXT = _model(
    "qwen3_next", 48, 2048, 16, 2, 5120, 151_936,
    head_dim=256, full_attention_interval=4, linear_conv_kernel_dim=4, linear_key_head_dim=128,
    linear_value_head_dim=128, linear_num_key_heads=16, linear_num_value_heads=32, num_experts=512,
    num_experts_per_tok=10, moe_intermediate_size=512, shared_expert_intermediate_size=512,
)  # fmt: skip
# Small ones, each with one thing that is easy to misread.
LATENT_EXPERTS = _model(
    "nemotron_h", 4, 1024, 8, 2, 768, 1000,
    hybrid_override_pattern="ME*E", head_dim=128, mamba_num_heads=32, mamba_head_dim=64, ssm_state_size=128,
    n_groups=8, moe_intermediate_size=768, moe_shared_expert_intermediate_size=1536, n_routed_experts=64,
    num_experts_per_tok=6, moe_latent_size=256,
)  # fmt: skip
WINDOW_HEADS = _model(
    "mimo_v2_flash", 6, 512, 16, 2, 2048, 1000,
    head_dim=96, v_head_dim=64, swa_num_attention_heads=16, swa_num_key_value_heads=4, swa_head_dim=96,
    swa_v_head_dim=64, sliding_window=128, hybrid_layer_pattern=[0, 1, 1, 1, 1, 0], moe_intermediate_size=256,
    n_routed_experts=16, num_experts_per_tok=2, moe_layer_freq=[0, 1, 1, 1, 1, 1],
)  # fmt: skip
SMALL_LLAMA = _model("llama", 4, 1024, 8, 8, 2048, 1000)
SMALL_MOE = _model(
    "qwen3_moe", 6, 512, 16, 4, 2048, 2000,
    head_dim=64, moe_intermediate_size=256, num_experts=32, num_experts_per_tok=4,
)  # fmt: skip
JAMBA = _model(
    "jamba", 32, 4096, 32, 8, 14_336, 65_536,
    attn_layer_period=8, attn_layer_offset=4, expert_layer_period=2, expert_layer_offset=1,
    num_experts=16, num_experts_per_tok=2, mamba_d_state=16, mamba_d_conv=4, mamba_expand=2,
)  # fmt: skip
