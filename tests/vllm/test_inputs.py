"""Requests that sample, have images, or arrive in pieces."""

import json

import pytest

from cluster.protocol.errors import InputError
from cluster.search.export import _failure_of
from tests.support.vllm import SCHEDULER, first_violation, needs_vllm, release, run, scenarios, wrap
from tests.vllm.test_clients_and_proxies import COLOCATED, PROMPT, SMALL, requests
from tests.vllm.test_export import written_test

pytestmark = needs_vllm

ALONE = "vllm", *SMALL, COLOCATED
CORE = "v1.engine.core:EngineCore"
SAMPLED = {"temperature": 1, "seed": 5, "max_tokens": 6}


def image(name, offset=2, length=5):
    return {"images": [{"id": name, "offset": offset, "length": length}]}


def pieces(*ends, **each):
    return {"pieces": [{"end": end} | each for end in ends]}


def outputs(*settings):
    result = run(*settings)
    assert result.violations == []
    return [tuple(record.tokens) for record in result.records]


def test_sampled_choices_diverge_and_a_seed_gives_the_same_tokens_after_a_hand_off():
    first, greedy, second, third = outputs(*ALONE, requests(SAMPLED | {"n": 3}, {"max_tokens": 6}))
    assert len({first, greedy, second, third}) == 4
    assert outputs("vllm", *SMALL, requests(SAMPLED | {"seed": 6})) == [second]


def test_choices_that_get_one_seed_are_caught(monkeypatch):
    def one_seed(child, parent, index):
        return child(parent, 0)

    wrap(monkeypatch, "v1.engine.parallel_sampling:ParentRequest", "_get_child_sampling_params", one_seed)
    assert [each.rule for each in run(*ALONE, requests(SAMPLED | {"n": 2})).violations] == ["wrong-token"]


def test_other_images_share_no_kv_and_a_hash_that_ignores_them_is_caught(monkeypatch):
    settings = *ALONE, requests(image("cat", 5, 2), image("dog", 5, 2), {}, image("cat", 5, 2))
    result = run(*settings)
    assert result.violations == [] and [each.prefix_hit for each in result.records] == [0, 4, 4, 8]
    monkeypatch.setattr("vllm.v1.core.kv_cache_utils.generate_block_hash_extra_keys", lambda *_: (None, 0))
    assert run(*settings).violations[0].check == "content"


@pytest.mark.parametrize(
    "more", [(), ("model=tiny-mamba", "groups=null"), ("ranks={prefill: 2, decode: 2}",)]
)
def test_an_image_that_spans_steps_is_handed_off(more):
    if more and release() < 35:
        pytest.skip("Mamba layers and ranks need vLLM 0.35")
    workload = requests(image("cat"), image("dog"), image("cat", 1), concurrency=3)
    assert len(outputs("vllm", *SMALL, *more, "engine.max_batched_tokens=4", workload)) == 3


def test_an_embedding_that_is_freed_too_soon_or_never_is_caught(monkeypatch):
    settings = *ALONE, "engine.max_batched_tokens=4", requests(image("cat"))
    with monkeypatch.context() as patch:
        wrap(
            patch, "v1.core.encoder_cache_manager:EncoderCacheManager", "free_encoder_input", lambda *_: None
        )
        assert run(*settings).violations[0].rule == "encoder-cache-slots"

    def hasty(schedule, scheduler, *arguments, **keywords):
        plan = schedule(scheduler, *arguments, **keywords)
        if not plan.scheduled_encoder_inputs:
            plan.free_encoder_mm_hashes += scheduler.encoder_cache_manager.cached
        return plan

    wrap(monkeypatch, SCHEDULER, "schedule", hasty)
    assert "Encoder cache miss" in run(*settings).violations[0].message


def test_an_embedding_in_the_wrong_place_is_caught(monkeypatch):
    def backwards(encode, *arguments):
        return [each.flip(0) for each in encode(*arguments)]

    wrap(monkeypatch, "v1.worker.gpu.mm.encoder_runner:EncoderRunner", "execute_mm_encoder", backwards)
    assert run(*ALONE, requests(image("cat"))).violations[0].check == "content"


@pytest.mark.parametrize("each", [{}, {"gap_ms": 300}, {"finish": "stop"}, {"finish": "stop", "gap_ms": 50}])
def test_a_prompt_in_pieces_gives_the_same_tokens_and_is_cached_as_a_whole(each):
    workload = requests(pieces(2, 6, **each) | image("cat", 3, 2), image("cat", 3, 2))
    result = run(
        *ALONE, "vllm.mixed_precision=true", "groups=[{kind: full}, {kind: window, window: 16}]", workload
    )
    streamed, whole = result.records
    assert result.violations == [] and streamed.tokens == whole.tokens and whole.prefix_hit == 8
    assert streamed.token_ns[0] >= 2e6 * each.get("gap_ms", 0)


def test_the_drafts_that_pad_a_piece_of_one_token_are_not_taken_for_guesses():
    if release() < 33:
        pytest.skip("drafts need vLLM 0.33")
    session = {"prompt_token_ids": [3, 2, 1, 0], "max_tokens": 4} | pieces(2, 3, gap_ms=50)
    assert outputs(*ALONE, "engine.draft_tokens=1", "engine.steps_in_flight=1", requests(session))


def test_a_block_that_keeps_the_hash_of_a_dropped_token_is_caught(monkeypatch):
    from cluster.protocol.tokens import with_output

    def stale(update, scheduler, session, piece):
        hashes = list(session.block_hashes)
        done = update(scheduler, session, piece)
        session.block_hashes[: len(hashes)] = hashes
        return done

    answered = with_output(PROMPT[:7], 1)
    assert answered != PROMPT[:8]
    wrap(monkeypatch, SCHEDULER, "_update_request_as_session", stale)
    assert (
        run(*ALONE, requests(pieces(7), {"prompt_token_ids": [*answered, 1]})).violations[0].check
        == "content"
    )


def test_a_hunt_finds_a_store_that_ignores_images_where_a_sound_one_passes():
    def with_images(*overrides):
        drawn = scenarios(400, "vllm-real-own-connector", *overrides)
        return (each for each in drawn if any(request.images for request in each.workload.requests))

    settings = {"kv_connector": "IgnoresImages", "kv_connector_module_path": "tests.vllm.connectors"}
    named = f"vllm.kv_transfer_config.colocated={json.dumps(settings | {'kv_role': 'kv_both'})}"
    for careless, sound in zip(with_images(named), with_images(), strict=True):
        if violation := first_violation(careless):
            assert "another prefix's" in violation.message and not first_violation(sound)
            return
    pytest.fail("no scenario showed it")


def test_the_exported_test_of_a_passing_run_with_all_three_passes():
    streamed = image("cat", 3, 2) | SAMPLED | pieces(2, 6, finish="stop", gap_ms=5)
    workload = requests(streamed, image("cat", 3, 2) | SAMPLED, image("dog", 3, 2) | SAMPLED)
    source = written_test("vllm-nixl", *SMALL, workload).source
    assert all(words in source for words in ("resumable=True", "seed=5", "images=(('dog', 3, 2),)"))
    assert _failure_of(source, "test_it.py") == ""


def test_a_hang_up_between_pieces_frees_the_session():
    result = run("vllm", *SMALL, "faults=[{kind: abort, at_ms: 200}]", requests(pieces(6, gap_ms=400)))
    assert result.violations == []
    assert [(each.status, each.workers) for each in result.records] == [("aborted", ["decode-0"])]


@pytest.mark.parametrize(
    ("setting", "request_keys", "words"),
    [
        ("seed=0", {"temperature": 3}, "from 0.01 to 2"),
        ("runtime=ray", image("cat"), "need `runtime: sim`"),
        ("capture_experts=true", pieces(2), "has `pieces`"),
    ],
)
def test_what_vllm_cannot_take_is_refused(setting, request_keys, words):
    with pytest.raises(InputError, match=words):
        run(*ALONE, "model=tiny-moe", setting, requests(request_keys))
