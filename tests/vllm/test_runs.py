"""Ordinary workloads on vLLM, under each connector and layout."""

import pytest

from cluster.protocol.errors import RunError
from tests.support.vllm import CACHE, needs_vllm, release, run, vllm_class, wrap

pytestmark = needs_vllm

WORKLOAD = (
    "workload={synthetic: {requests: 8, prompt_tokens: 18, output_tokens: 9, prefix_tokens: 16, prefixes: 4},"
    " concurrency: 3, passes: 2}",
    "engine={block_size: 4, blocks: 40, max_batched_tokens: 14}",
)
HYBRID = "groups=[{kind: full}, {kind: window, window: 8}]"
PRIVATE = "groups=[{kind: full}, {kind: private_window, window: 8}, {kind: ring, window: 3}]"
LAYOUTS = {
    "full": [],
    "private": [PRIVATE],
    "hybrid": [HYBRID],
    "mixed": [HYBRID, "vllm.mixed_precision=true"],
}
CONNECTORS = {
    "none": ["workers={colocated: 1}"],
    "nixl": [],
    "offloading": ["workers={colocated: 1}", "offload.blocks=256"],
    "multi": ["offload.blocks=256"],
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("connector", CONNECTORS)
def test_every_request_gets_its_output_by_the_path_that_the_config_names(connector, layout):
    if layout == "mixed" and connector in ("offloading", "multi") and release() < 36:
        pytest.skip("it would meet `vllm-zero-before-store`")
    steps = 1 + (list(CONNECTORS).index(connector) + list(LAYOUTS).index(layout)) % 2
    settings = [f"engine.steps_in_flight={steps}"]
    result = run("vllm", *WORKLOAD, *CONNECTORS[connector], *LAYOUTS[layout], *settings)
    assert result.violations == []
    assert [len(record.tokens) for record in result.records] == [9] * 16
    assert any(record.transfer_ns for record in result.records) == (connector in ("nixl", "multi"))
    assert any(record.offload_hit for record in result.records) == (connector in ("offloading", "multi"))
    assert bool(result.counters["loads.NixlConnector"]) == (connector in ("nixl", "multi"))
    assert bool(result.counters["loads.OffloadingConnector"]) == (connector in ("offloading", "multi"))
    assert bool(result.counters["zeroing.window.zeroed"]) == (layout == "mixed")
    if release() > 31:  # which exempts by token range
        assert bool(result.counters["zeroing.full.exempt"]) == (layout == "mixed" and connector != "none")


@pytest.mark.parametrize(("layout", "checks"), [("hybrid", []), ("mixed", ["zeroing"])])
def test_zeroing_is_demanded_only_where_vllm_promises_it(monkeypatch, layout, checks):
    wrap(monkeypatch, CACHE, "take_new_block_ids", lambda take, cache: take(cache)[:0])
    result = run("vllm", *WORKLOAD, *LAYOUTS[layout])
    assert [violation.check for violation in result.violations[:1]] == checks


def test_an_engine_that_starts_again_and_gets_no_request_holds_nothing():
    kill = "faults=[{kind: kill, when: handoff, request: 0, worker: prefill}]"
    one = "workload={synthetic: {requests: 1, prompt_tokens: 9, output_tokens: 2}}"
    assert run("vllm", one, "offload.blocks=16", kill).violations == []


def test_damaged_kv_is_seen():
    result = run("vllm", *WORKLOAD, "faults=[{kind: corrupt, request: 2}]")
    assert "found damaged KV" in result.violations[0].message


@pytest.mark.parametrize(("policy", "status"), [("recompute", "finished"), ("fail", "failed")])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_failed_read_follows_the_policy_and_its_lease_times_out(layout, policy, status):
    fault = "faults=[{kind: transfer_fail, request: 0}]"
    result = run("vllm", *WORKLOAD, *LAYOUTS[layout], fault, f"transfer.on_failure={policy}")
    assert result.violations == []
    assert result.records[0].status == status
    assert result.counters["mark.lease_expired"] == result.counters["transfers.failed"] > 0


def test_heartbeats_keep_a_lease_while_its_request_waits():
    slow = ["engine.max_seqs=1", "transfer.lease_s=0.1", "cost.decode_ms=[10, 0, 0]"]
    result = run("vllm", *WORKLOAD, *slow)
    assert max(record.decode_queue_ns + record.transfer_ns for record in result.records) > 0.15e9
    assert result.violations == [] and not result.counters["mark.lease_expired"]


def test_a_name_that_has_moved_is_an_error_of_kvrigs_and_no_finding(monkeypatch):
    monkeypatch.delattr(vllm_class(CACHE), "evict_blocks")
    with pytest.raises(RunError, match=r"does not fit vllm .* no attribute 'evict_blocks'"):
        run("vllm", *WORKLOAD, "faults=[{kind: evict}]")


def test_so_is_a_signature_that_has_changed_even_where_vllm_may_refuse(monkeypatch):
    monkeypatch.setattr(vllm_class("v1.engine.core:EngineCore"), "reset_prefix_cache", lambda core: True)
    with pytest.raises(RunError, match="unexpected keyword argument 'reset_running_requests'"):
        run("vllm", *WORKLOAD, "faults=[{kind: reset}]")


def test_the_same_error_inside_vllm_is_its_crash(monkeypatch):
    wrap(monkeypatch, CACHE, "allocate_slots", lambda _, cache, *call, **options: cache.evict)
    assert run("vllm", *WORKLOAD).violations[0].check == "crash"


def test_a_prefill_that_stops_short_may_load_its_prompts_last_block_whole(monkeypatch):
    if release() >= 35:
        pytest.skip("from 0.35 on, the tokens that prefill leaves out get no hash")
    nixl = "distributed.kv_transfer.kv_connector.v1.nixl.base_scheduler:NixlBaseConnectorScheduler"
    wrap(monkeypatch, nixl, "_prefill_backoff", lambda *_: 1)
    prompt = [4, 2, 6, 7, 2, 5, 0, 2, 2, 7, 6]
    requests = [
        {"prompt_token_ids": prompt, "max_tokens": 1},
        {"prompt_token_ids": prompt[:9], "max_tokens": 1, "at_ms": 300},
    ]
    groups = "groups=[{kind: full}, {kind: window, window: 2}]"
    settings = [groups, "vllm.mixed_precision=true", "engine.block_size=3", "offload.blocks=32"]
    result = run("vllm", f"workload.requests={requests}", "engine.blocks=44", *settings)
    assert result.violations == []
    assert result.records[1].offload_hit
