"""SGLang's real scheduler and transfer code, in the simulator."""

import gc
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from cluster.search.trial import run_scenario, try_scenario
from tests.support.sglang import needs_sglang, run, scenarios

pytestmark = needs_sglang

HYBRID = "groups=[{kind: full}, {kind: window, window: 6}]"
TABLES = ("request_status", "failure_records", "_deferred_ack_poisoned_rooms", "_staging_outstanding")
KNOWN = (
    "content/slot-not-filled",
    "content/wrong-draft-kv",
    "content/wrong-hit",
    "crash/NixlError-in-transport.import_registration",
    "crash/RemoteDisconnect-in-transport.import_registration",
    "crash/RuntimeError-in-conn.transfer_worker",
    *[f"leak/host-table-{backend}KVManager.{table}" for backend in ("Mooncake", "Nixl") for table in TABLES],
    "leak/locked-slots",
    "outcome/unexplained-failure",
    "race/write-outlives-hold",
)


@pytest.mark.parametrize("backend", ["mooncake", "nixl"])
@pytest.mark.parametrize(
    "setup",
    [[], ["engine.steps_in_flight=1"], [HYBRID], [HYBRID, "engine.block_size=1", "engine.blocks=128"]],
)
def test_each_backend_hands_every_request_over(backend, setup):
    result = run(f"sglang.args.all.disaggregation_transfer_backend={backend}", *setup)
    assert not result.violations
    assert result.counters[f"hits.{backend}"] == len(result.records) == 8
    assert result.counters[f"stores.{backend}"] and result.counters["hits.radix"]


def test_the_host_tier_gives_back_what_the_pool_evicted():
    result = run("workers={colocated: 1}", "engine.blocks=8", "offload.blocks=64", "workload.concurrency=1")
    assert not result.violations
    assert result.counters["stores.hicache"] and result.counters["loads.hicache"]


@pytest.mark.parametrize("backup", ["cpu_tensor", "host_pool"])
def test_a_retracted_request_comes_back_with_its_kv(backup):
    result = run(
        "sglang.env.decode.SGLANG_TEST_RETRACT=true",
        f"sglang.args.decode.disaggregation_decode_retraction_backup={backup}",
        "workload.synthetic.output_tokens=12",
    )
    assert not result.violations and result.counters["preemptions"]


def test_a_search_finds_only_what_the_manual_lists():
    trials = [try_scenario(config) for config in scenarios(100)]
    assert [trial.refusal for trial in trials if trial.refusal] == []
    assert [trial.finding for trial in trials if trial.finding and not trial.finding.startswith(KNOWN)] == []
    coverage = sum((trial.coverage for trial in trials), Counter())
    assert all(coverage[name] for name in ("hits.mooncake", "hits.nixl", "hits.radix", "stores.hicache"))


def digests():
    return [run_scenario(config).digest for config in scenarios(12)]


def test_a_seed_gives_one_digest_across_processes_and_hash_seeds():
    command = [sys.executable, "-c", "from tests.sglang.test_runs import digests; print(digests())"]
    environment = os.environ | {"PYTHONHASHSEED": "7"}
    there = subprocess.check_output(command, env=environment, text=True, cwd=Path(__file__).parents[2])
    assert there.strip() == str(digests())


def test_a_run_leaves_no_scheduler_behind():
    for _ in range(3):
        run("offload.blocks=16")
    assert not [
        each for each in gc.get_objects() if type(each).__name__ in ("Scheduler", "UnifiedRadixCache")
    ]


def test_a_request_that_streams_outlives_a_prefill_worker_that_had_not_yet_answered():
    long = list(range(8)) * 3
    result = run(
        f"workload={{requests: [{{prompt_token_ids: [1, 2], max_tokens: 12}}, {{prompt_token_ids: {long}, "
        "max_tokens: 1, at_ms: 10}]}",
        "engine.max_batched_tokens=8",
        "cost={prefill_ms: [20, 0, 0], decode_ms: [4, 0, 0], latency_ms: 1}",
        "faults=[{kind: kill, at_ms: 35, worker: prefill}]",
    )
    assert not result.violations
    assert result.records[0].status == "finished" and result.faults


def test_a_lost_outcome_excuses_another_decode_workers_wait_behind_an_optimistic_prefill():
    requests = [{"prompt_token_ids": [number, 1], "max_tokens": 2} for number in range(6)]
    drops = [{"kind": "drop", "when": "loading", "target": "completion", "request": n} for n in (0, 2)]
    result = run(
        "workers={prefill: 1, decode: 2}",
        "engine.max_seqs=1",
        "transfer.lease_s=0.5",
        f"workload={{requests: {requests}}}",
        f"faults={drops}",
        "sglang.args={all: {disaggregation_decode_allocation_policy: prefill_complete}, "
        "decode: {disaggregation_decode_extra_slots: 0}}",
    )
    assert not result.violations
    assert result.records[5].status == "failed" and result.counters["excused.outcome-lost"]
