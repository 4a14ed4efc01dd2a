"""Requests as clients send them, behind proxies as they really behave."""

import json

import pytest

from cluster.protocol.errors import InputError
from tests.support.vllm import first_violation, needs_vllm, release, run, scenarios, wrap

pytestmark = needs_vllm

PROMPT = [1, 2, 3, 4, 5, 6, 7, 0, 1]
SMALL = "engine={block_size: 4, blocks: 40}", "faults=[]"
COLOCATED = "workers={colocated: 1}"


def requests(*changes, concurrency=1):
    every = [{"prompt_token_ids": PROMPT, "max_tokens": 3} | change for change in changes]
    return f"workload={json.dumps({'requests': every, 'concurrency': concurrency})}"


@pytest.mark.parametrize("key", ["cache_salt", "adapter"])
def test_tenants_share_no_kv_and_an_engine_that_lets_them_is_caught(monkeypatch, key):
    settings = "vllm", *SMALL, COLOCATED, requests({key: "a"}, {key: "b"}, {}, {key: "a"})
    result = run(*settings)
    assert result.violations == [] and [each.prefix_hit for each in result.records] == [0, 0, 0, 8]

    def forgetful(add, core, request):
        request.cache_salt = request.lora_request = None
        return add(core, request)

    wrap(monkeypatch, "v1.engine.core:EngineCore", "preprocess_add_request", forgetful)
    assert run(*settings).violations[0].check == "content"


def test_a_hunt_finds_a_store_that_ignores_salts():
    settings = {"kv_connector": "IgnoresSalt", "kv_connector_module_path": "tests.vllm.connectors"}
    named = f"vllm.kv_transfer_config.colocated={json.dumps(settings | {'kv_role': 'kv_both'})}"
    found = filter(None, map(first_violation, scenarios(60, "vllm-real-own-connector", named)))
    assert "another prefix's" in next(found).message


def test_the_lowest_priority_runs_first():
    workload = requests({"priority": 2}, {"priority": 1}, {"priority": 0}, concurrency=3)
    records = run("vllm", *SMALL, COLOCATED, "engine.max_seqs=1", workload).records
    assert [each.index for each in sorted(records, key=lambda each: each.end_ns)] == [2, 1, 0]


def test_a_block_that_is_cached_and_evicted_within_one_step_is_no_finding():
    """The first is scheduled and then preempted, and the second takes the block that it was to fill."""
    workload = requests(
        {"prompt_token_ids": PROMPT[:6], "priority": 1},
        {"prompt_token_ids": PROMPT[1:], "at_ms": 5},
        concurrency=None,
    )
    engine = "engine={block_size: 4, blocks: 4, steps_in_flight: 1}"
    cost = "cost={prefill_ms: [10, 0, 0], decode_ms: [10, 0, 0]}"
    result = run("vllm", "faults=[]", COLOCATED, engine, cost, workload)
    assert result.violations == [] and result.counters["mark.preempted"]


def test_a_hand_off_may_run_out_while_the_proxy_waits_for_a_decode_worker():
    if release() < 35:
        pytest.skip("it reads without asking whether the lease holds")
    kill = "faults=[{kind: kill, when: queued, request: 0, worker: decode}]"
    slow_restart = "cost.delays=[{message: abort, ms: 700}]"
    result = run("vllm-nixl", SMALL[0], "transfer.lease_s=0.5", kill, slow_restart, requests({}))
    assert result.violations == [] and result.counters["excused.hand-off-timed-out"] == 1


def test_every_choice_of_every_prompt_is_answered_by_one_worker():
    result = run("vllm", *SMALL, "workers={colocated: 2}", requests({"prompts": [[7, 7]], "n": 2}))
    assert result.violations == []
    assert [(each.prompt_tokens, len(each.tokens)) for each in result.records] == [(9, 3)] * 2 + [(2, 3)] * 2
    assert len({each.workers[0] for each in result.records}) == 1


def test_the_hand_off_of_several_prompts_is_whatever_vllms_server_returns(monkeypatch):
    def the_last_prompts(respond, server, answers, *rest):
        return respond(server, answers[::-1], *rest)

    assert run("vllm-two-prompts").violations[0].request == 1
    server = "entrypoints.openai.completion.serving:OpenAIServingCompletion"
    wrap(monkeypatch, server, "request_output_to_completion_response", the_last_prompts)
    assert run("vllm-two-prompts").violations[0].request == 0


@pytest.mark.parametrize("dispatch", ["serial", "together", "decode_first"])
@pytest.mark.parametrize("config", ["vllm-mooncake", "vllm-nixl-push", "vllm-moriio-write"])
def test_each_order_of_the_legs_hands_off(config, dispatch):
    result = run(config, *SMALL, requests({}), f"proxy.dispatch={dispatch}")
    assert result.violations == [] and result.counters["transfers.count"]
    (record,) = result.records
    assert len(record.tokens) == 3


@pytest.mark.parametrize("cancels", [True, False])
def test_a_prefill_goes_on_after_a_hang_up_unless_its_proxy_cancels(cancels):
    abort = (
        "faults=[{kind: abort, when: handoff}]",
        "engine.max_batched_tokens=1",
        "cost.prefill_ms=[9, 0, 0]",
    )
    result = run("vllm-mooncake", *SMALL, requests({}), *abort, f"proxy.cancels={cancels}")
    assert result.violations == [] and result.records[0].status == "aborted"
    assert (result.counters["steps"] < len(PROMPT)) == cancels


@pytest.mark.parametrize(
    ("retry", "workers", "status"),
    [("both", 4, "finished"), ("decode", 3, "finished"), ("none", 2, "aborted")],
)
def test_a_retry_sends_again_what_its_proxy_would(retry, workers, status):
    result = run("vllm-nixl", *SMALL, requests({}), "faults=[{kind: retry}]", f"proxy.retry={retry}")
    assert (len(result.records[0].workers), result.records[0].status) == (workers, status)


def test_a_second_turn_reads_the_first_ones_kv_back_from_decode():
    extra = "kv_connector_extra_config={bidirectional_kv_xfer: true, kv_recompute_threshold: 0}"
    both = [f"vllm.kv_transfer_config.{role}.{extra}" for role in ("prefill", "decode")]
    (first,) = run("vllm-nixl", *SMALL, requests({"max_tokens": 9})).records
    turns = requests({"max_tokens": 9}, {"prompt_token_ids": [*PROMPT, *first.tokens, 1]})
    result = run("vllm-nixl", *SMALL, *both, turns)
    assert result.violations == []
    assert result.records[1].prefix_hit + result.records[1].offload_hit == len(PROMPT) + 8


def test_a_finding_names_the_real_proxies_that_can_cause_it():
    (violation,) = run("vllm-push-waits-in-queue").violations
    assert "by its own id" in violation.note and "example proxy" in violation.note
    assert run("vllm-push-waits-in-queue", "proxy.ids=engine").violations == []


@pytest.mark.parametrize(
    ("config", "setting", "words"),
    [("vllm-nixl", "dispatch=together", "must be `serial`"), ("vllm-mooncake", "like=smg", "example, llm-d")],
)
def test_a_proxy_that_cannot_serve_the_connector_is_refused(config, setting, words):
    with pytest.raises(InputError, match=words):
        run(config, f"proxy.{setting}")
