"""Restarts, lost connections, idle waits and the context's limit: what is a finding, and what is none."""

from random import Random

import pytest

from cluster.config.file import load_config
from cluster.driver.experiment import prepare
from cluster.protocol.errors import InputError
from cluster.search.scenarios.faults import draw_fault
from tests.support.vllm import needs_vllm, release, run, scenarios, wrap

pytestmark = needs_vllm
V1 = "distributed.kv_transfer.kv_connector.v1"
RESTART = "vllm-restart-keeps-clock"  # three requests far apart, and a kill of prefill after the first


@pytest.fixture(autouse=True)
def newest_release():
    if release() < 36:
        pytest.skip("these change the code of 0.36")


def over(connector):
    return [f"vllm.kv_transfer_config.{role}.kv_connector={connector}" for role in ("prefill", "decode")]


def rules(result):
    return {violation.rule for violation in result.violations}


def test_only_the_first_load_from_a_worker_that_kept_its_id_may_fail(monkeypatch):
    result = run(RESTART, *over("MooncakeConnector"))
    assert result.violations == [] and result.counters["excused.peer-restarted"] == 1
    worker = f"{V1}.mooncake.mooncake_connector:MooncakeConnectorWorker"
    wrap(monkeypatch, worker, "_forget_peer_agents", lambda *_: None)
    assert rules(run(RESTART, *over("MooncakeConnector"))) == {"unexplained-recompute"}
    assert run(RESTART, *over("MooncakeConnector"), "vllm.keeps_engine_id=false").violations == []


def test_a_lost_connection_stays_down_until_a_new_handshake(monkeypatch):
    fault = "faults=[{kind: library_refusal, target: connection, request: 0}]"
    result = run(RESTART, fault)
    assert result.violations == [] and result.counters["loads.NixlConnector"] == 2
    wrap(
        monkeypatch,
        f"{V1}.nixl.base_worker:NixlBaseConnectorWorker",
        "_cleanup_remote_engines",
        lambda *_: None,
    )
    assert rules(run(RESTART, fault)) == {"unexplained-recompute"}


def test_a_pull_may_not_wait_out_its_timeout_for_a_prefill_that_was_aborted(monkeypatch):
    settings = (
        *over("MooncakeConnector"),
        "proxy.dispatch=together",
        "engine.max_batched_tokens=1",
        "faults=[{kind: socket_delay, at_ms: 390, ms: 30},"
        " {kind: abort, when: prefill, after: 1, request: 1}]",
    )
    assert run(RESTART, *settings).violations == []

    async def forgetting(original, worker, metadata):
        await original(worker, metadata)
        worker._expired_transfer_ids.clear()

    wrap(
        monkeypatch,
        f"{V1}.mooncake.mooncake_connector:MooncakeConnectorWorker",
        "record_send_reqs",
        forgetting,
    )
    assert rules(run(RESTART, *settings)) == {"unexplained-wait"}


def test_a_copy_that_a_fault_holds_is_no_wait_for_a_dead_peer():
    result = run(RESTART, "vllm.keeps_engine_id=false", "faults.0.when=loading", "faults.0.ms=1500")
    assert result.faults and result.violations == []


@pytest.mark.parametrize(("timeout_s", "found"), [(1, set()), (600, {"unexplained-wait"})])
def test_a_store_that_hangs_may_not_hold_up_the_scheduler(timeout_s, found):
    result = run(
        "vllm-mooncake-store",
        f"vllm.kv_transfer_config.colocated.kv_connector_extra_config={{lookup_timeout_s: {timeout_s}}}",
        "workers={colocated: 1}",
        "workload.limit=3",
        "faults=[{kind: library_delay, when: queued, request: 2, target: lookup, ms: 750}]",
    )
    assert result.faults and rules(result) == found


@pytest.mark.parametrize(("timeout_s", "found"), [(60, 0), (10**6, 1)])
def test_a_table_that_a_clock_sweeps_must_let_go_within_an_hour(timeout_s, found):
    requests = [{"prompt_token_ids": [1, 2, 3], "max_tokens": 2, "at_ms": ms} for ms in (0, 400, 61_000)]
    result = run(
        "vllm-moriio-unmatched-release",
        f"vllm.kv_transfer_config.prefill.kv_connector_extra_config.defer_timeout={timeout_s}",
        f"workload.requests={requests}",
    )
    assert ["_pending_unmapped_acks" in each.rule for each in result.violations] == [True] * found


def session(length, end=6):
    request = {"prompt_token_ids": [1] * length, "max_tokens": 3, "pieces": [{"end": end}]}
    return "vllm-offloading", "faults=[]", "engine.max_context=12", f"workload={{requests: [{request}]}}"


@pytest.mark.parametrize(("length", "tokens"), [(9, 3), (11, 1), (12, 0), (15, 0)])
def test_a_session_ends_at_the_contexts_limit(length, tokens):
    result = run(*session(length))
    assert result.violations == [] and len(result.records[0].tokens) == tokens


@pytest.mark.parametrize(("length", "end"), [(16, 6), (13, 11)])
def test_a_piece_that_a_server_would_refuse_is_bad_input(length, end):
    name, *overrides = session(length, end)
    with pytest.raises(InputError, match="context of 12"):
        prepare(load_config(name, overrides))


@pytest.mark.parametrize(
    ("name", "fatal"),
    [("vllm-offloading", {"stream"}), ("vllm-nixl", {"connection"}), ("vllm-nixl-push", set())],
)
def test_a_fault_that_right_code_need_not_survive_is_drawn_only_for_code_that_means_to(name, fatal):
    config, rng = next(scenarios(1, name, "search.vary=[workload]")), Random(0)
    drawn = {draw_fault(config, rng, kind, 0).aim for kind in ("library_error", "library_refusal") * 60}
    assert drawn & {"stream", "connection"} == fatal


def test_the_swarm_nears_the_contexts_limit_keeps_ids_and_comes_back_much_later():
    drawn = list(scenarios(150))
    assert any(each.vllm.keeps_engine_id for each in drawn)
    assert any(each.workload.requests[-1].at_ms > 120_000 * each.transfer.lease_s for each in drawn)
    lengths = [
        (len(r.prompt_token_ids), each.engine.max_context) for each in drawn for r in each.workload.requests
    ]
    assert any(limit and length >= limit for length, limit in lengths)


def test_a_refusal_excuses_a_failed_load_only_while_earlier_reads_drain():
    def with_last_request_at(at_ms):
        requests = [
            {"prompt_token_ids": [token] * 14, "max_tokens": 1, "at_ms": each}
            for token, each in enumerate([0, 0, 10, at_ms])
        ]
        return run(
            "vllm-nixl",
            "groups=[{kind: full}]",
            "transfer={on_failure: fail, lease_s: 0.5}",
            "cost={prefill_ms: [3, 0, 0], decode_ms: [3, 0, 0], kv_bytes_per_token: 1000000, link_gbps: 0.8}",
            "faults=[{kind: library_refusal, when: handoff, request: 2, target: poll}]",
            f"workload={{requests: {requests}}}",
        )

    during, after = with_last_request_at(220), with_last_request_at(2000)
    assert during.violations == [] and during.records[3].status == "failed"
    assert after.violations == [] and after.records[3].status == "finished"
