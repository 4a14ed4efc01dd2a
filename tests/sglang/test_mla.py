"""A model with MLA layers gets SGLang's own MLA pool and transfers."""

import json

import pytest

from cluster.protocol.errors import InputError
from cluster.search.trial import try_scenario
from tests.support.sglang import needs_sglang, run, scenarios, sglang_class

MLA = {
    "model_type": "deepseek_v3", "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2,
    "num_attention_heads": 4, "vocab_size": 512, "max_position_embeddings": 512, "kv_lora_rank": 16,
    "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 8,
}  # fmt: skip


def model(folder, **more):
    (folder / "config.json").write_text(json.dumps(MLA | more))
    return f"model={folder}"


@needs_sglang
@pytest.mark.parametrize("backend", ["mooncake", "nixl"])
def test_each_backend_hands_latents_over(backend, tmp_path, monkeypatch):
    manager, is_mla = sglang_class("disaggregation.common.conn:CommonKVManager"), []
    real = manager.__init__

    def build(self, *arguments, **keywords):
        real(self, *arguments, **keywords)
        is_mla.append(self.is_mla_backend)

    monkeypatch.setattr(manager, "__init__", build)
    result = run(model(tmp_path), f"sglang.args.all.disaggregation_transfer_backend={backend}")
    assert not result.violations and result.counters[f"hits.{backend}"] == 8
    assert is_mla == [True, True]


@needs_sglang
def test_the_host_tier_gives_latents_back():
    tier = "workers={colocated: 1}", "engine.blocks=8", "offload.blocks=64", "workload.concurrency=1"
    result = run("model=tiny-mla", *tier)
    assert not result.violations and result.counters["loads.hicache"]


@needs_sglang
def test_a_hunt_finds_a_bug_that_only_mla_has(monkeypatch):
    manager = sglang_class("disaggregation.common.conn:CommonKVManager")
    real = manager.get_mla_kv_ptrs_with_pp

    def a_layer_short(self, *arguments):
        sources, targets, layers = real(self, *arguments)
        return sources, targets, layers - self.is_mla_backend

    monkeypatch.setattr(manager, "get_mla_kv_ptrs_with_pp", a_layer_short)
    with_mla = (each for each in scenarios(20) if each.model == "tiny-mla")
    assert any((try_scenario(each).finding or "").startswith("content") for each in with_mla)


def test_an_indexer_is_refused_by_name(tmp_path):
    with pytest.raises(InputError, match="sparse-attention indexer"):
        run(model(tmp_path, index_head_dim=8, index_n_heads=2, index_topk=4))
