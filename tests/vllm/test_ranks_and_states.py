"""Ranks and Mamba layers in the real worker: they move KV, and a mistake in either shows."""

import pytest

from cluster.protocol.errors import InputError
from tests.support.vllm import needs_vllm, release, run, vllm_class, wrap

pytestmark = needs_vllm

NIXL = "distributed.kv_transfer.kv_connector.v1.nixl"
SMALL = ("faults=[]", "workload.synthetic={requests: 2, prompt_tokens: [6, 11], output_tokens: 3}")
MAMBA = "model=tiny-mamba"


@pytest.fixture(autouse=True)
def newest_release():
    if release() < 35:
        pytest.skip("ranks and Mamba layers need vLLM 0.35")


def ranks(prefill, decode):
    return f"ranks={{prefill: {prefill}, decode: {decode}}}"


@pytest.mark.parametrize(
    ("name", "settings", "copies"),
    [
        ("vllm-nixl", [ranks(2, 1)], 2),
        ("vllm-nixl", [ranks(1, 4)], 4),
        ("vllm-nixl-push", [ranks(1, 2)], 2),
        ("vllm-nixl", [MAMBA], 1),
        ("vllm-nixl", [MAMBA, ranks(4, 2)], 4),
    ],
)
def test_each_request_is_handed_off_in_a_copy_for_each_pair_of_ranks(name, settings, copies):
    result = run(name, *SMALL, *settings)
    assert result.violations == []
    assert result.counters["transfers.count"] == 2 * copies


def test_a_rank_that_takes_itself_for_another_reads_the_wrong_heads(monkeypatch):
    run("vllm-nixl", *SMALL)  # the stand-ins must come before the connector is imported
    worker = vllm_class(f"{NIXL}.base_worker:NixlBaseConnectorWorker")
    monkeypatch.setattr(f"{worker.__module__}.get_tensor_model_parallel_rank", lambda: 0)
    assert run("vllm-nixl", *SMALL, ranks(1, 2)).violations[0].check == "content"


def test_a_rank_that_builds_another_batch_is_seen(monkeypatch):
    def shifted(prepare, runner, *arguments, **options):
        batch = prepare(runner, *arguments, **options)
        batch.input_ids[0] += runner.vllm_config.parallel_config.rank
        return batch

    run("vllm-nixl", *SMALL)
    wrap(monkeypatch, "v1.worker.gpu.model_runner:GPUModelRunner", "prepare_inputs", shifted)
    assert run("vllm-nixl", *SMALL, ranks(2, 2)).violations[0].check == "ranks"


def test_a_state_that_is_not_moved_to_its_next_block_is_seen(monkeypatch):
    run("vllm-nixl", *SMALL, MAMBA)
    wrap(monkeypatch, "v1.worker.mamba_utils:MambaSpecDecodeGPUContext", "run_fused_precopy", lambda *_: None)
    violation = run("vllm-nixl", *SMALL, MAMBA).violations[0]
    assert (violation.check, violation.group) == ("content", "recurrent")


def test_a_state_that_is_cached_as_a_reset_preempts_its_request_is_no_finding():
    requests = "[{prompt_token_ids: [6], max_tokens: 9}, {prompt_token_ids: [5], max_tokens: 1, at_ms: 25}]"
    result = run(
        "vllm-nixl",
        MAMBA,
        "engine={block_size: 4, blocks: 11, max_batched_tokens: 4, steps_in_flight: 1}",
        f"workload={{requests: {requests}}}",
        "faults=[{kind: reset, when: handoff, request: 1}]",
        "cost={prefill_ms: [3, 0, 0], decode_ms: [3, 0, 0], latency_ms: 1}",
    )
    assert result.violations == []
    assert result.counters["mark.preempted"] == 1


@pytest.mark.parametrize(
    ("name", "settings", "cause"),
    [
        ("vllm-nixl", [ranks(4, 1)], "more than 2 ranks to fewer"),
        ("vllm-nixl", [ranks(2, 1), "groups=[{kind: full}, {kind: ring, window: 2}]"], "with a `ring`"),
        ("vllm-nixl-push", [ranks(2, 4)], "push to more than 2 ranks"),
        ("vllm-nixl", [MAMBA, "engine.block_size=2", "engine.blocks=99"], "at least 4"),
        ("vllm-nixl", ["groups=[{kind: recurrent}]"], "must follow one `full` group"),
    ],
)
def test_what_it_cannot_run_is_refused(name, settings, cause):
    if "more than 2 ranks" in cause and release() >= 36:
        assert run(name, *SMALL, *settings).violations == []
        return
    with pytest.raises(InputError, match=cause):
        run(name, *settings)
