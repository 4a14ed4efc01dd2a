"""`vllm.args` as it is read, which needs no vLLM."""

import json

import pytest

from cluster.config.file import dump_config, load_config
from cluster.protocol.errors import InputError
from cluster.subjects.vllm.serve_args import args_of, config_of
from cluster.subjects.vllm.serve_line import parse_line

NIXL = {"kv_connector": "NixlConnector", "kv_role": "kv_both"}


def loaded(*overrides, **args):
    return load_config("vllm", [f"vllm.args={json.dumps(args)}", *overrides])


def test_a_line_is_read_as_a_shell_and_vllm_would_read_it():
    line = """
        export VLLM_KV_CACHE_LAYOUT=LBNHC
        exec vllm serve owner/name \\
          -tp 2 --block_size=32 --no-enable-prefix-caching -O3 \\
          # --tracing $ENDPOINT \\
          --max-model-len -1 --kv-cache-dtype-skip-layers 0 sliding_window --trust-remote-code \\
          --kv-transfer-config.kv_role kv_both --hf-overrides '{"a": "b c",
             "d": 1}'
    """
    assert parse_line(line) == {
        "VLLM_KV_CACHE_LAYOUT": "LBNHC",
        "model": "owner/name",
        "tensor_parallel_size": 2,
        "block_size": 32,
        "enable_prefix_caching": False,
        "optimization_level": 3,
        "max_model_len": -1,
        "kv_cache_dtype_skip_layers": [0, "sliding_window"],
        "trust_remote_code": True,
        "kv_transfer_config": {"kv_role": "kv_both"},
        "hf_overrides": {"a": "b c", "d": 1},
    }


@pytest.mark.parametrize(
    "line",
    [
        "vllm serve a/b \\\r\n  --block-size 8 \\\r\n",
        "#!/bin/bash\nvllm serve a/b --block-size 8 &",
        "nohup /opt/bin/vllm serve a/b --block-size 8 > 'my log' 2>&1 &",
        "vllm serve a/b --block-size 8 2>&1 | tee -a log",
        "vllm serve a/b --block-size=8;  # it's $5 cheaper",
        "python3 -u -m vllm.entrypoints.openai.api_server --model a/b --block-size 8",
        ["a/b", "--block-size", 8],
    ],
)
def test_a_pasted_command_gives_the_same_as_a_clean_one(line):
    assert loaded("model=null", all=line) == loaded("model=null", all="a/b --block-size 8")


def test_a_value_keeps_what_only_looks_like_shell_syntax():
    line = """A_B=1 && vllm serve --host a#b --hf-overrides '{"a": "# > &;"}' --x.backends+ UCX,GDS -dpl 2"""
    assert parse_line(line) == {
        "A_B": "1",
        "host": "a#b",
        "hf_overrides": {"a": "# > &;"},
        "x": {"backends": ["UCX", "GDS"]},
        "data_parallel_size_local": 2,
    }


def test_secrets_are_not_stored():
    line = "HF_TOKEN=hush AWS_SECRET_ACCESS_KEY=hush vllm serve --api-key hush hush --hf-token $HUSH"
    stored = dump_config(loaded(all=line, decode={"--api-key": "hush", "VLLM_API_KEY": "hush"}))
    assert "hush" not in stored.lower() and "api_key" in stored


def test_arguments_move_to_kvrigs_keys_and_the_config_reads_back_the_same(tmp_path):
    config = loaded(
        all=f"--block-size 8 --no-async-scheduling --kv-transfer-config '{json.dumps(NIXL)}'",
        prefill={"--tensor-parallel-size": 2},
        decode={"max-num-seqs": 3, "watermark": 0.1},
    )
    assert (config.engine.block_size, config.engine.steps_in_flight) == (8, 1)
    assert config.rank_counts == {"prefill": 2, "decode": 1}
    assert config.vllm.kv_transfer_config == {"prefill": NIXL, "decode": NIXL}
    assert args_of(config, "decode") == {"max_num_seqs": 3, "watermark": 0.1}
    assert [config_of(config, role).engine.max_seqs for role in ("prefill", "decode")] == [64, 3]
    (tmp_path / "again.yaml").write_text(dump_config(config, False))
    assert load_config(tmp_path / "again.yaml") == config


def test_a_role_with_smaller_blocks_holds_as_many_tokens():
    engine = config_of(loaded("engine.blocks=10", prefill={"block_size": 4}), "prefill").engine
    assert (engine.block_size, engine.blocks) == (4, 40)


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        ({"all": "-tp $TP_SIZE"}, r"vllm.args.all: write the value of \$TP_SIZE"),
        ({"decode": "--hf-overrides '{"}, "vllm.args.decode: No closing quotation"),
        ({"all": "--seed 1 # as YAML folds it --block-size 8"}, "a comment hides --block-size"),
        ({"all": "vllm serve a/b & vllm serve a/b"}, "'vllm' follows the end of the command"),
        ({"all": "vllm serve --port 1\nvllm serve --port 2"}, "'serve' follows the end of the command"),
        ({"all": "--enable-expert-parallel a/b"}, "Expected `bool`.*enable_expert_parallel"),
        ({"all": "--enable-return-routed-experts=False"}, "Expected `bool`"),
        ({"all": "--hf-overrides x"}, "Expected `object`.*hf_overrides"),
        ({"all": "--hf-overrides.num_hidden_layers 0"}, "num_hidden_layers"),
        ({"all": "docker run owner/name"}, "both stand where the model's name goes"),
        ({"all": "--block-size many"}, "vllm.args.all: .*block_size"),
        ({"all": "--block-size 32"}, "`block_size` contradicts `engine.block_size`"),
        ({"prefill": "a/b", "decode": "a/c"}, "`model` must be the same for every role"),
    ],
)
def test_what_cannot_be_read_is_refused_with_its_place(args, cause):
    with pytest.raises(InputError, match=cause):
        loaded("engine.block_size=8", **args)
