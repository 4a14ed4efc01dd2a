"""Each module weighs what the checkpoint's quantisation says, in whichever way it says it."""

import json

import pytest

from cluster.model.describe import describe
from cluster.model.shape.read import read_shape
from cluster.protocol.config import Config
from cluster.protocol.errors import InputError
from tests.support.model_configs import LATENT_EXPERTS, SMALL_LLAMA, SMALL_MOE

FOUR_BITS = {"weights": {"num_bits": 4}, "targets": ["Linear"]}
EXPERTS = [f"model.layers.{layer}.mlp.experts" for layer in range(6)]
ATTENTION = [f"model.layers.{layer}.self_attn.{name}_proj" for layer in range(6) for name in "qkvo"]


def quantised(raw, **config):
    return read_shape(raw | {"quantization_config": config})


def test_modelopts_side_file_is_read(tmp_path):
    side = {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8", "exclude_modules": ["lm_head"]}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": side}))
    raw = SMALL_LLAMA | {"intermediate_size": 4096, "num_key_value_heads": 2}
    (tmp_path / "config.json").write_text(json.dumps(raw))
    shape = describe(Config(model=str(tmp_path), runtime="sim")).layout.shape
    assert (shape.weights.bytes, shape.kv_bytes_per_token, shape.eight_bit_math) == (64_913_408, 2048, True)
    with pytest.raises(InputError, match=r"\(modelopt\) is not supported"):
        describe(Config(model=str(tmp_path), runtime="ray"))


@pytest.mark.parametrize(
    "config",
    [
        {"config_groups": {"a": FOUR_BITS}, "ignore": [f"model.layers.{n}.self_attn*" for n in range(4)]},
        {"config_groups": {"a": FOUR_BITS}, "ignore": ["lm_head", "re:.*self_attn.*"]},
        {"config_groups": {"a": FOUR_BITS | {"targets": [r"re:model\.layers\.\d+\.mlp\..*"]}}},
        {"quant_algo": "NVFP4", "exclude_modules": ["language_model.model.layers.*.self_attn"]},
        {"quant_algo": "NVFP4", "exclude_modules": ["*.attn.*", "model.layers.4*", "mtp*"]},
        {"quant_method": "awq", "bits": 4, "modules_to_not_convert": ["self_attn", "gate"]},
        {"quant_method": "awq", "bits": 4, "ignored_layers": ["qkv_proj", "o_proj"]},
        {"load_in_4bit": True, "llm_int8_skip_modules": ATTENTION},
        {"quant_method": "gptq", "bits": 4, "dynamic": {"-:.*self_attn.*": {}}},
        {"quant_method": "gptq", "bits": 16, "dynamic": {"+:.*mlp.*": {"bits": 4}}},
        {"quant_method": "auto-round", "bits": 4, "extra_config": {name: {"bits": 16} for name in ATTENTION}},
    ],
)
def test_attention_that_is_left_out_keeps_its_16_bits(config):
    shape = quantised(SMALL_LLAMA, **config)
    assert (shape.weights.bytes, shape.unknown_modules) == (51_019_776, ())


@pytest.mark.parametrize(
    "config",
    [
        {
            "config_groups": {
                "a": {"weights": {"num_bits": 8}, "targets": ATTENTION},
                "b": {"weights": {"num_bits": 4}, "targets": EXPERTS},
            }
        },
        {
            "quantized_layers": {name: {"quant_algo": "FP8"} for name in ATTENTION}
            | {f"{name}.31.w{n}": {"quant_algo": "W4A16_NVFP4"} for name in EXPERTS for n in (1, 2, 3)}
        },
        {"quant_method": "mxfp8", "moe_quant_algo": "NVFP4"},
    ],
)
def test_a_checkpoint_may_have_several_precisions(config):
    assert quantised(SMALL_MOE, **config).weights.bytes == 52_264_960


def test_a_name_leaves_out_one_layer_and_not_those_that_start_with_its_number():
    deep = SMALL_LLAMA | {"num_hidden_layers": 12}
    whole = quantised(deep, quant_method="fp8").dense
    assert (
        quantised(deep, quant_method="fp8", ignore=["model.layers.1"]).dense.bytes == whole.bytes * 13 // 12
    )


def test_the_head_is_quantised_only_where_it_is_named():
    named = quantised(SMALL_LLAMA, quantized_layers={"lm_head": {"quant_algo": "FP8"}})
    assert (named.head.bytes, quantised(SMALL_LLAMA, quant_algo="FP8").head.bytes) == (1_024_000, 2_048_000)


def test_modules_are_found_under_a_familys_own_names():
    layers = {"backbone.layers.0.mixer.out_proj": {"quant_algo": "FP8"}}
    saved = (
        read_shape(LATENT_EXPERTS).weights.bytes
        - quantised(LATENT_EXPERTS, quantized_layers=layers).weights.bytes
    )
    assert saved == 1024 * 32 * 64


def test_a_module_that_matches_nothing_is_named():
    names = ["model.layers.0.novel_proj", "model.layers.0.input_layernorm", "visual.blocks.0.attn.qkv"]
    assert quantised(SMALL_LLAMA, quant_method="fp8", ignore=names).unknown_modules == (names[0],)
