"""Each kind of parallelism, and a drafter with KV: they move KV, and a mistake in any of them shows."""

import json

import pytest

from cluster.protocol.errors import InputError
from tests.support.vllm import needs_vllm, release, run, scenarios, vllm_class, wrap

pytestmark = needs_vllm

TWO = ("faults=[]", "workload.synthetic={requests: 2, prompt_tokens: [9, 18], output_tokens: 4}")
# The second prompt pushes the first out of the pool, so the third loads it from the store.
AGAIN = (
    "faults=[]",
    "engine.blocks=7",
    "workload={concurrency: 1, requests: ["
    + ", ".join(
        f"{{prompt_token_ids: {[token] * size}, max_tokens: 1}}"
        for token, size in [(1, 17), (2, 24), (1, 17)]
    )
    + "]}",
)
PLAIN = ("groups=null", "vllm.mixed_precision=false")
MLA = "model=tiny-mla"
DATA = {"data_parallel_size": 2, "enable_expert_parallel": True}
STAGES = {"pipeline_parallel_size": 2}
DCP = {"decode_context_parallel_size": 2}
PCP = {"prefill_context_parallel_size": 2}
RUNNER = "v1.worker.gpu.model_runner:GPUModelRunner"


@pytest.fixture(autouse=True)
def newest_release():
    if release() < 36:
        pytest.skip("most of these need vLLM 0.36")


def args(**by_role):
    return f"vllm.args={json.dumps(by_role)}"


def ranks(prefill, decode):
    return f"ranks={{prefill: {prefill}, decode: {decode}}}"


def drafter(method="mtp", **more):
    return {"speculative_config": {"method": method, "num_speculative_tokens": 2, **more}}


@pytest.mark.parametrize(
    ("name", "settings", "copies"),
    [
        ("vllm-mooncake", [ranks(1, 2)], 2),
        ("vllm-moriio-write", [ranks(2, 1), args(all=DATA)], 4),
        ("vllm-mooncake-pull", [args(prefill={"data_parallel_size": 2})], 1),
        ("vllm-nixl", [args(prefill=STAGES)], 2),
        ("vllm-mooncake", [args(decode=STAGES)], 2),
        ("vllm-nixl", [MLA, ranks(2, 1), args(prefill=DCP)], 2),
        ("vllm-nixl-push", [MLA, "vllm.kernel_block_size=2", args(prefill=PCP)], 1),
        ("vllm-nixl", ["model=tiny-sparse-mla", args(all=drafter())], 1),
        ("vllm-nixl", [ranks(1, 2), args(prefill=STAGES, all=drafter("eagle3", model="some/checkpoint"))], 4),
    ],
)
def test_each_request_is_handed_off_and_checked(name, settings, copies):
    result = run(name, *TWO, *PLAIN, *settings)
    assert result.violations == []
    assert result.counters["transfers.count"] == 2 * copies
    assert sum(count for key, count in result.counters.items() if key.startswith("loads.")) == 2


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("vllm-offloading", ["ranks={colocated: 2}", args(all=drafter("eagle"))]),
        ("vllm-simple-offload", [args(all=STAGES)]),
        ("vllm-mooncake-store", ["ranks={colocated: 2}", args(all=STAGES)]),
    ],
)
def test_a_store_gives_every_rank_its_part_back(name, settings):
    result = run(name, *AGAIN, *PLAIN, "workers={colocated: 1}", *settings)
    assert result.violations == []
    assert sum(count for key, count in result.counters.items() if key.startswith("loads.")) == 1


def test_a_data_parallel_server_is_one_worker_for_each_rank():
    result = run("vllm-nixl", *TWO, args(decode={"data_parallel_size": 3}))
    assert [each.name for each in result.workers] == ["prefill-0", "decode-0", "decode-1", "decode-2"]


@pytest.mark.parametrize(("rank", "failed"), [(1, 1), (3, 0)])
def test_a_failed_transfer_strikes_only_the_rank_that_it_names(rank, failed):
    fault = f"faults=[{{kind: transfer_fail, request: 0, rank: {rank}}}]"
    result = run("vllm-nixl", *TWO, MLA, ranks(4, 2), fault)
    assert result.violations == []
    assert result.counters["transfers.failed"] == failed


def test_a_stall_of_one_ranks_link_lets_the_others_copies_end():
    fault = "faults=[{kind: stall, target: transfer, when: handoff, request: 0, rank: 1, ms: 500}]"
    loads = [each for each in run("vllm-nixl", *TWO, ranks(2, 2), fault).spans if each.name == "load"]
    assert sorted(each.end_ns > 500e6 for each in loads) == [False, False, True, True]


def test_a_slot_that_is_damaged_on_one_rank_is_seen():
    fault = "faults=[{kind: corrupt, request: 0, rank: 1}]"
    assert run("vllm-nixl", *TWO, MLA, ranks(2, 2), args(all=DCP), fault).violations[0].check == "content"


@pytest.mark.parametrize(
    ("settings", "check"),
    [
        ([args(all=STAGES)], "content"),
        ([MLA, args(all=PCP)], "ranks"),
        ([MLA, "ranks={colocated: 2}", args(all=DCP)], "ranks"),
    ],
)
def test_a_last_rank_that_writes_other_slots_is_seen(monkeypatch, settings, check):
    def shifted(prepare, runner, batch):
        tables, slots = prepare(runner, batch)
        return tables, slots + runner.parallel_config.rank

    run("vllm-offloading", *TWO, *PLAIN)
    wrap(monkeypatch, RUNNER, "prepare_attn", shifted)
    assert run("vllm-offloading", *TWO, *PLAIN, *settings).violations[0].check == check


def test_a_drafters_kv_that_is_left_out_of_a_hand_off_is_seen(monkeypatch):
    def all_but_the_drafters(register, connector, caches):
        *_, last = caches
        return register(connector, caches | {last: caches[last].clone()})

    run("vllm-nixl", *TWO)
    connector = "distributed.kv_transfer.kv_connector.v1.nixl.connector:NixlBaseConnector"
    wrap(monkeypatch, connector, "register_kv_caches", all_but_the_drafters)
    violation = run("vllm-nixl", *TWO, args(all=drafter())).violations[0]
    assert (violation.check, violation.rule) == ("content", "drafter")


def test_a_hit_whose_drafter_saw_another_next_token_is_seen(monkeypatch):
    prompts = ", ".join(
        f"{{prompt_token_ids: [1, 2, 3, 4, {token}, 6, 7], max_tokens: 2}}" for token in (5, 0)
    )
    settings = (
        "faults=[]",
        *PLAIN,
        f"workload={{concurrency: 1, requests: [{prompts}]}}",
        args(all=drafter()),
    )
    assert run("vllm-offloading", *settings).violations == []
    monkeypatch.setattr(vllm_class("config:VllmConfig"), "_resolve_num_hash_lookahead_tokens", lambda _: 0)
    violation = run("vllm-offloading", *settings).violations[0]
    assert (violation.rule, violation.position) == ("drafter", 3)


def test_a_hunt_draws_each_kind_in_a_minority_of_its_scenarios():
    drawn = [json.dumps(config.vllm.args) for config in scenarios(300)]
    for name in (*DATA, *STAGES, *DCP, *PCP, "speculative_config"):
        assert 0 < sum(name in each for each in drawn) < 50, name


@pytest.mark.parametrize(
    ("name", "settings", "cause"),
    [
        ("vllm-nixl", [args(decode=STAGES)], "only for a `kv_producer`"),
        ("vllm-nixl", [args(all=DCP)], "must divide the number of ranks"),
        ("vllm-nixl", [args(prefill=PCP)], "only for a model with MLA"),
        (
            "vllm-nixl",
            [args(all={"pipeline_parallel_size": 0})],
            "`pipeline_parallel_size`: Expected `int` >= 1",
        ),
        ("vllm-nixl", [args(all=DATA), "faults=[{kind: kill, request: 1}]"], "its whole server"),
        ("vllm-nixl", [args(decode=drafter())], "the same for prefill and decode"),
        ("vllm-nixl", [args(all=drafter("medusa"))], "must be one of eagle"),
        ("vllm-nixl", [args(all=drafter(parallel_drafting=True))], "takes only"),
        ("vllm-nixl", [args(all={"speculative_config": "mtp"})], "vllm.args.all"),
        ("vllm-moriio-write", [args(all={"data_parallel_size": 2})], "add `enable_expert_parallel`"),
        (
            "vllm-mooncake",
            [*PLAIN, "model=tiny-linear", args(prefill={"pipeline_parallel_size": 3})],
            "fewer attention",
        ),
        ("vllm-moriio-read", [ranks(1, 2)], "as many KV heads"),
    ],
)
def test_what_it_cannot_run_is_refused(name, settings, cause):
    with pytest.raises(InputError, match=cause):
        run(name, *settings)
