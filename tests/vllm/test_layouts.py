"""vLLM's private groups, drafts and routed experts: each passes, and its check can fail."""

from itertools import count

import numpy as np
import pytest

from tests.support.vllm import SCHEDULER, needs_vllm, release, run, wrap

pytestmark = needs_vllm

SHARED_PREFIXES = (
    "workload={synthetic: {requests: 3, prompt_tokens: 6, output_tokens: 5, prefix_tokens: 16, prefixes: 1},"
    " concurrency: 1}",
    "engine={block_size: 4, blocks: 40, max_batched_tokens: 6}",
)
COLOCATED = "workers={colocated: 1}"
PRIVATE = "groups=[{kind: full}, {kind: private_window, window: 8}, {kind: ring, window: 3}]"
EXPERTS = ("model=tiny-moe", "groups=[{kind: full}]", "capture_experts=true")


@pytest.mark.parametrize("workers", [COLOCATED, "workers={prefill: 1, decode: 1}"])
def test_private_groups_are_rebuilt_after_a_hit_and_handed_off(workers):
    result = run("vllm", *SHARED_PREFIXES, PRIVATE, workers)
    assert result.violations == []
    assert result.records[-1].status == "finished" and result.records[-1].prefix_hit


def test_a_hit_whose_private_window_is_not_replayed_is_found(monkeypatch):
    wrap(monkeypatch, SCHEDULER, "_mark_prefix_replay", lambda *_, **__: 0)
    result = run("vllm", *SHARED_PREFIXES, PRIVATE, COLOCATED)
    assert result.violations[0].check == "content"


def test_a_whole_prompt_that_is_loaded_may_be_cached_before_its_replay_ends():
    """The replay takes several steps, each beside another request's token."""
    prompt = "prompt_token_ids: [1, 2, 3, 4, 5, 6, 7, 1], max_tokens: 1"
    other = "{prompt_token_ids: [2], max_tokens: 12, at_ms: 100}"
    result = run(
        "vllm",
        *(COLOCATED, "offload={blocks: 64}", "faults=[]"),
        "groups=[{kind: full}, {kind: private_window, window: 4}]",
        "engine={block_size: 2, blocks: 32, max_batched_tokens: 2, steps_in_flight: 1}",
        f"workload={{requests: [{{{prompt}}}, {other}, {{{prompt}, at_ms: 101}}]}}",
        "cost={prefill_ms: [3, 0, 0], decode_ms: [3, 0, 0], latency_ms: 1}",
    )
    assert result.violations == []
    assert result.counters["loads.OffloadingConnector"] == 1


def test_a_request_that_replays_and_preempts_itself_does_not_stop_the_clock(monkeypatch):
    """It goes on so until the first request's lease ends, which takes simulated time."""
    preemptions = count()

    def counted(preempt, *arguments, **options):
        assert next(preemptions) < 100
        return preempt(*arguments, **options)

    shared = [1, 2, 3, 4, 5, 6, 7] * 2 + [1, 2]
    first = f"{{prompt_token_ids: {[*shared, 3, 3, 3, 3]}, max_tokens: 1}}"
    second = f"{{prompt_token_ids: {[*shared, 4, 4, 4, 4]}, max_tokens: 1, at_ms: 20}}"
    wrap(monkeypatch, SCHEDULER, "_preempt_request", counted)
    result = run(
        "vllm",
        *("workers={prefill: 1, decode: 1}", "transfer.lease_s=0.5"),
        "groups=[{kind: full}, {kind: private_window, window: 4}]",
        "engine={block_size: 4, blocks: 8, max_batched_tokens: 4, steps_in_flight: 1}",
        f"workload={{requests: [{first}, {second}]}}",
        "faults=[{kind: stall, when: handoff, request: 0, target: transfer, ms: 100}]",
        "cost={prefill_ms: [3, 0, 0], decode_ms: [3, 0, 0], latency_ms: 1}",
    )
    assert result.violations == []
    assert next(preemptions) > 10


def test_drafts_are_taken_and_rejected_without_changing_the_output():
    plain, drafted = (run("vllm", *SHARED_PREFIXES, COLOCATED, f"engine.draft_tokens={n}") for n in (0, 2))
    assert drafted.violations == []
    assert [record.tokens for record in drafted.records] == [record.tokens for record in plain.records]
    assert drafted.counters["steps"] < plain.counters["steps"]


def test_routed_experts_come_back_for_a_hit_and_through_a_hand_off():
    result = run("vllm", *SHARED_PREFIXES, *EXPERTS, *[COLOCATED] * (release() < 35))
    assert result.violations == []
    assert result.records[-1].prefix_hit and result.records[-1].experts


def test_stored_experts_that_come_back_shifted_are_found(monkeypatch):
    run("vllm", *SHARED_PREFIXES, COLOCATED, "workload.synthetic.requests=1")  # imports vLLM as kvrig does
    from vllm.distributed.aux_output_connector import worker

    read = worker.materialize_routed_experts
    monkeypatch.setattr(worker, "materialize_routed_experts", lambda *a, **k: np.roll(read(*a, **k), 1, 0))
    assert run("vllm", *SHARED_PREFIXES, *EXPERTS, COLOCATED).violations[0].check == "experts"
