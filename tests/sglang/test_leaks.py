"""What a scheduler keeps for ever, or does for ever, once a bug is put into it."""

import pytest

from tests.support.sglang import needs_sglang, run, sglang_class

pytestmark = needs_sglang

CACHE = "mem_cache.unified_radix_cache:UnifiedRadixCache"
RETIRER = "managers.scheduler_components.request_retirer"
HOST_POOL = ("sglang.args.decode={disaggregation_decode_retraction_backup: host_pool, hicache_ratio: 8.0}",)
RETRACTS = (*HOST_POOL, "sglang.env.decode.SGLANG_TEST_RETRACT=true", "workload.synthetic.output_tokens=12")
ABORT_BEHIND_A_FULL_BATCH = (
    "engine.max_seqs=1",
    "workload.synthetic.output_tokens=12",
    "faults=[{kind: abort, when: loaded, request: 1}]",
)
NO_CHECK_OF_ITS_OWN = "sglang.env.all.SGLANG_ENABLE_STRICT_MEM_CHECK_DURING_IDLE=false"


@pytest.mark.parametrize(
    ("owner", "release", "setup", "rule"),
    [
        (CACHE, "unlock", ["engine.blocks=128"], "locked-slots"),
        (CACHE, "discard_kv_cache_backup", RETRACTS, "host-slots"),
        ("disaggregation.utils:ReqToMetadataIdxAllocator", "free", [], "metadata-rows"),
        (
            RETIRER,
            "release_kv_cache",
            ["engine={block_size: 4, blocks: 128, prefix_cache: false}", NO_CHECK_OF_ITS_OWN],
            "slots",
        ),
    ],
)
def test_a_leak_that_sglang_does_not_notice_is_found(monkeypatch, owner, release, setup, rule):
    assert not run(*setup).violations
    monkeypatch.setattr(sglang_class(owner), release, lambda *_, **__: None)
    violation = run(*setup).violations[0]
    assert (violation.check, violation.rule) == ("leak", rule)


def test_an_abort_reaches_a_request_behind_a_full_batch():
    assert run(*ABORT_BEHIND_A_FULL_BATCH).counters["mark.decode_abort_in_waiting"]


def test_a_livelock_is_reported_within_a_thousand_retractions(monkeypatch):
    def retract_all(*, batch, request_retirer):
        requests = list(batch.reqs)
        for request in requests:
            request_retirer.retract(request, evict_for_req_count=0, offload_kv=True)
        batch.filter_batch(keep_indices=[])
        return requests, 1.0, []

    monkeypatch.setattr(sglang_class("managers.scheduler"), "retract_decode", retract_all)
    monkeypatch.setattr(
        sglang_class("managers.schedule_batch:ScheduleBatch"), "check_decode_mem", lambda _: False
    )
    result = run(*HOST_POOL, "transfer.lease_s=0.5", "workload.synthetic.requests=1")
    assert result.violations[0].rule == "livelock"
    assert result.counters["preemptions"] < 1000


@pytest.mark.parametrize("table", ["request_status", "required_prefill_response_num_table"])
def test_a_room_that_stays_in_a_table_is_found(monkeypatch, table):
    receiver = sglang_class("disaggregation.common.conn:CommonKVReceiver")
    clear = receiver.clear

    def clear_all_but_one(self):
        kept = {self.bootstrap_room: getattr(self.kv_mgr, table).get(self.bootstrap_room)}
        clear(self)
        getattr(self.kv_mgr, table).update(kept)

    monkeypatch.setattr(receiver, "clear", clear_all_but_one)
    assert [each.rule for each in run().violations] == [f"host-table-MooncakeKVManager.{table}"]
