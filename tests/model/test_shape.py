"""A model's size from its `config.json` alone, against published figures and against transformers."""

import json
from pathlib import Path

import pytest
import torch
import transformers

from cluster.driver.experiment import prepare
from cluster.model.describe import describe
from cluster.model.shape.read import read_shape
from cluster.protocol.config import Config
from tests.support.inputs import public_data
from tests.support.model_configs import (
    DEEPSEEK_V3,
    GPT_OSS,
    JAMBA,
    LATENT_EXPERTS,
    LLAMA_70B,
    QWEN_SMALL,
    WINDOW_HEADS,
)


@pytest.mark.parametrize(
    ("raw", "kv_bytes", "billions"),
    [
        (LLAMA_70B, 327_680, 70.6),
        (DEEPSEEK_V3, 70_272, 671),
        (GPT_OSS, 73_728, 116.8),
        (JAMBA, 4 << 30 >> 18, 52),
    ],
)
def test_sizes_are_the_published_ones(raw, kv_bytes, billions):
    shape = read_shape(raw)
    assert shape.kv_bytes_per_token == kv_bytes
    assert shape.weights.parameters / 1e9 == pytest.approx(billions, rel=0.015)


def test_quantised_weights_and_kv_weigh_less():
    assert read_shape(GPT_OSS).weights.bytes / 2**30 == pytest.approx(60.8, rel=0.01)
    awq = read_shape(LLAMA_70B | {"quantization_config": {"quant_method": "awq", "bits": 4}})
    assert awq.dense.bytes / awq.dense.parameters == pytest.approx(0.53, abs=0.01) and not awq.eight_bit_math
    assert read_shape(LLAMA_70B, eight_bit_kv=True).kv_bytes_per_token == 327_680 // 2


def test_every_rank_holds_the_whole_latent():
    assert read_shape(DEEPSEEK_V3).attention[0].token_bytes_on_a_rank(8) == 70_272


FAMILIES = """llama mistral mixtral qwen2 qwen2_moe qwen3 qwen3_moe qwen3_next gemma gemma2 gemma3 phi phi3
gpt2 gptj gpt_neox gpt_bigcode opt bloom falcon mpt starcoder2 cohere2 olmo2 olmoe glm4 glm4_moe
deepseek_v3 gpt_oss llama4_text jamba bamba mamba mamba2 falcon_h1 nemotron_h
minimax ernie4_5_moe granitemoe qwen3_5_text glm_moe_dsa mimo_v2_flash"""


@pytest.mark.parametrize("family", FAMILIES.split())
def test_parameters_are_as_many_as_transformers_builds(family):
    config = transformers.AutoConfig.for_model(family).get_text_config()
    with torch.device("meta"):
        built = transformers.AutoModelForCausalLM.from_config(config).num_parameters()
    shape = read_shape(json.loads(config.to_json_string(False)))
    assert shape.weights.parameters == pytest.approx(built, rel=0.04)
    assert shape.unknown_keys == ()


@pytest.mark.parametrize("key", ["moe_latent_size", "routed_expert_hidden_size"])
def test_experts_may_be_narrower_than_the_model(key):
    raw = LATENT_EXPERTS | {"moe_latent_size": None, key: 256}
    assert read_shape(raw).weights.parameters == pytest.approx(
        70_921_312, rel=0.002
    )  # as transformers builds


def test_window_layers_may_have_their_own_heads():
    shape = read_shape(WINDOW_HEADS)
    assert {(each.window, each.kv_heads) for each in shape.attention} == {(0, 2), (128, 4)}
    assert (shape.kv_bytes_per_token, shape.routed_layers) == (6400, 5)


def test_a_state_weighs_more_where_the_config_keeps_it_in_float32():
    wide, plain = (
        read_shape(LATENT_EXPERTS | {"mamba_ssm_cache_dtype": "float32"}),
        read_shape(LATENT_EXPERTS),
    )
    assert wide.state_bytes - plain.state_bytes == 2 * 32 * 64 * 128


def test_an_unknown_key_that_looks_like_a_size_is_named_in_the_summary(tmp_path):
    novel = {"novel_head_dim": 64, "sparse_attention_config": {"index_dim": 128}, "novel_rank": 0, "seed": 3}
    (tmp_path / "config.json").write_text(json.dumps(QWEN_SMALL | novel))
    [notice] = prepare(Config(model=str(tmp_path), runtime="sim")).notices
    assert notice.endswith("does not know them: novel_head_dim, sparse_attention_config.index_dim")


@pytest.mark.parametrize(
    ("folder", "billions", "kv_bytes"),
    [
        ("MiniMaxAI--MiniMax-M2.5", 229, 253_952),
        ("Qwen--Qwen3-235B-A22B-FP8", 235, 192_512),
        ("Qwen--Qwen3-32B", 32.8, 262_144),
        ("Qwen--Qwen3.5-397B-A17B", 397, 30_720),
        ("deepseek-ai--DeepSeek-R1", 671, 70_272),
        ("meta-llama--Meta-Llama-3.1-8B", 8.03, 131_072),
        ("zai-org--GLM-5", 744, 100_152),
    ],
)
def test_published_configs_are_read_whole(folder, billions, kv_bytes):
    path = Path(public_data(f"models/{folder}/config.json"))
    info = describe(Config(model=str(path.parent), runtime="sim"))
    assert info.layout.shape.weights.parameters / 1e9 == pytest.approx(billions, rel=0.003)
    assert (info.layout.shape.kv_bytes_per_token, info.notices) == (kv_bytes, [])


def test_a_multimodal_config_is_read_as_its_language_model_with_that_familys_defaults():
    text = {"model_type": "gemma3_text", "hidden_size": 2560, "num_hidden_layers": 34, "sliding_window": 1024}
    shape = read_shape({"model_type": "gemma3", "text_config": text, "vision_config": {"hidden_size": 1152}})
    assert {(each.window, each.token_bytes) for each in shape.attention} == {(0, 5 * 4096), (1024, 29 * 4096)}


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"hidden_size": None}, "no hidden_size"),
        ({"num_hidden_layers": "80"}, "num_hidden_layers must be a whole number"),
        ({"layer_types": ["novel"] * 80}, "a novel layer keeps"),
        ({"quantization_config": {"quant_method": "novel"}}, "how many bits"),
        ({"rope_scaling": 4}, "not of the kind"),
        ({"is_encoder_decoder": True}, "not a causal"),
    ],
)
def test_what_cannot_be_sized_is_refused_and_not_guessed(keys, cause):
    with pytest.raises(ValueError, match=cause):
        read_shape(LLAMA_70B | keys)


@pytest.mark.parametrize("runtime", ["sim", "ray"])
@pytest.mark.parametrize("stated", [128, 512])
def test_yarn_lengthens_the_context_once(tmp_path, runtime, stated):
    yarn = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
    raw = QWEN_SMALL | {"max_position_embeddings": stated, "rope_scaling": yarn}
    (tmp_path / "config.json").write_text(json.dumps(raw))
    assert describe(Config(model=str(tmp_path), runtime=runtime)).layout.max_context == 512
