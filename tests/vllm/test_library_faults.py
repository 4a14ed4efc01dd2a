"""Faults in vLLM's libraries and sockets: what they force is no finding, and a test repeats them."""

import pytest

from cluster.search import export
from tests.support.vllm import needs_vllm, release, run
from tests.vllm.test_export import written_test

pytestmark = needs_vllm
NIXL = "vllm-read-outlives-error"  # one request over NIXL; each test gives its own faults


@pytest.mark.parametrize("policy", ["recompute", "fail"])
@pytest.mark.parametrize(
    "fault",
    [
        "kind: library_error, target: handshake",
        "kind: library_error, target: transfer",
        "kind: library_refusal, target: transfer, for_ms: 100",
        "kind: socket_delay, ms: 200",
        "kind: disconnect",
    ],
)
def test_a_load_that_a_fault_fails_is_no_finding(fault, policy):
    result = run(NIXL, f"faults=[{{{fault}}}]", f"transfer.on_failure={policy}")
    assert result.faults and result.violations == []
    assert result.records[0].status == ("finished" if policy == "recompute" else "failed")


def test_a_fault_whose_call_never_comes_has_not_fired():
    assert run(NIXL, "faults=[{kind: library_error, target: lookup}]").faults == []


@pytest.mark.parametrize(("preempt", "preemptions"), [("true", 1), ("false", 0)])
def test_a_reset_preempts_only_if_it_is_told_to(preempt, preemptions):
    fault = f"faults=[{{kind: reset, preempt: {preempt}}}]"
    result = run(NIXL, fault, "workload.requests.0.max_tokens=6")
    assert result.violations == [] and result.counters["preemptions"] == preemptions


def test_a_thread_order_repeats():
    one, again = (run("vllm-push-lost-write", "thread_order=5", "faults=[]") for _ in range(2))
    assert one.violations == [] and one.digest == again.digest


def test_an_exported_test_repeats_the_faults_and_the_thread_order():
    faults = "[{kind: library_delay, ms: 30}, {kind: library_error, target: poll, when: loading}]"
    test = written_test(NIXL, f"faults={faults}", "thread_order=5")
    assert all(line in test.source for line in ("WORLD.thread_order = 5", "    end_delay(1)"))
    assert test.fails_with in export._failure_of(test.source, "test_it.py")


def test_a_look_up_that_is_asked_again_after_a_hang_gets_its_answer_before_that_goes_stale():
    if release() < 36:
        pytest.skip("its look-ups are not kept for a while")
    extra = "kv_connector_extra_config={lookup_async: true, lookup_prefetch_limit: 2}"
    result = run(
        "vllm-mooncake-store",
        f"vllm.kv_transfer_config.colocated.{extra}",
        "workers={colocated: 1}",
        "workload.limit=3",
        "faults=[{kind: library_delay, when: queued, request: 2, target: lookup, ms: 750}]",
    )
    assert result.violations == [] and result.faults
