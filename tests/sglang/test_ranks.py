"""Each tensor-parallel rank is a whole scheduler of SGLang's."""

import pytest

from cluster.search.trial import try_scenario
from tests.support.sglang import needs_sglang, run, scenarios, sglang_class

pytestmark = needs_sglang

TWO = "ranks={prefill: 2, decode: 2}"


@pytest.mark.parametrize(
    ("backend", "model", "prefill", "decode"),
    [
        ("mooncake", "tiny-dense", 2, 1),
        ("mooncake", "tiny-mla", 1, 2),
        ("nixl", "tiny-dense", 1, 4),
        ("nixl", "tiny-mla", 2, 1),
        ("nixl", "tiny-dense", 2, 2),
    ],
)
def test_ranks_hand_every_request_over(backend, model, prefill, decode):
    result = run(
        f"model={model}",
        f"ranks={{prefill: {prefill}, decode: {decode}}}",
        f"sglang.args.all.disaggregation_transfer_backend={backend}",
        "thread_order=3",
    )
    assert not result.violations and result.counters[f"hits.{backend}"] == 8
    assert result.counters[f"loads.{backend}"] >= 8 * decode


def test_a_copy_that_fails_on_one_rank_fails_its_request_on_all():
    result = run(
        TWO,
        "sglang.args.all.disaggregation_transfer_backend=nixl",
        "workload.passes=1",
        "faults=[{kind: transfer_fail, request: 3, rank: 1}]",
    )
    assert not result.violations and result.counters["transfers.failed"] == 1
    assert [record.status for record in result.records] == ["finished"] * 3 + ["failed"]


def test_damage_on_the_second_rank_alone_is_seen():
    assert run(TWO, "faults=[{kind: corrupt, request: 0, rank: 1}]").violations[0].check == "content"


def test_ranks_that_do_not_agree_on_a_transfer_are_found(monkeypatch):
    monkeypatch.setattr(sglang_class("disaggregation.utils"), "all_reduce_flags", lambda flags, **_: flags)
    found = run(TWO, "faults=[{kind: stall, target: transfer, worker: prefill, request: 0, rank: 1, ms: 50}]")
    assert "RanksOutOfStep" in found.violations[0].message


def test_a_hunt_finds_heads_that_go_to_the_wrong_rank(monkeypatch):
    manager = sglang_class("disaggregation.mooncake.conn:MooncakeKVManager")
    real = manager.send_kvcache_slice

    def always_the_first_heads(self, session, source, pointers, target, decode_rank, *rest, **options):
        return real(self, session, source, pointers, target, 0, *rest, **options)

    monkeypatch.setattr(manager, "send_kvcache_slice", always_the_first_heads)
    widening = (each for each in scenarios(200) if each.ranks.prefill < each.ranks.decode)
    assert any((try_scenario(each).finding or "").startswith("content") for each in widening)
