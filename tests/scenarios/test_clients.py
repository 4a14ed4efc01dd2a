"""Cache salts, several choices and the proxy's settings, on the built-in engine."""

import json

import pytest

from cluster.config.file import load_config
from cluster.config.migrations import migrated
from cluster.engine.sequence import Sequence
from cluster.protocol.errors import InputError
from cluster.protocol.proxy import Proxy
from cluster.protocol.workload import ANYONE
from cluster.search.edits import with_request
from cluster.search.moves import plainer_clients
from cluster.search.trial import run_scenario
from cluster.subjects.proxies import plainer_proxies, who_can_cause

PROMPT = [1, 2, 3, 4, 5, 6, 7, 0, 1]
WITH_IMAGE = {"prompt_token_ids": PROMPT, "images": [{"id": "a", "offset": 1, "length": 3}]}
VLLM = ["subject=vllm"]
REAL = {"example": Proxy(dispatch="together", cancels=False), "llm-d": Proxy(dispatch="together")}


def config_with(*requests, more=()):
    workload = json.dumps({"requests": [{"max_tokens": 3} | each for each in requests], "concurrency": 1})
    return load_config(
        "everything", ["model=tiny-dense", "engine.block_size=4", f"workload={workload}", *more]
    )


def salted():
    return config_with(*[{"prompt_token_ids": PROMPT, "cache_salt": salt} for salt in ("a", "b", None, "a")])


def test_only_requests_with_the_same_salt_share_kv():
    result = run_scenario(salted())
    assert result.violations == []
    assert [record.prefix_hit for record in result.records] == [0, 0, 0, 8]


def test_an_engine_that_leaves_the_salt_out_of_its_hashes_is_caught(monkeypatch):
    extend = Sequence.extend_hashes

    def unsalted(self, size):
        request, self.request = self.request, type("Unsalted", (), {"tenant": ANYONE})
        extend(self, size)
        self.request = request

    monkeypatch.setattr(Sequence, "extend_hashes", unsalted)
    violation = run_scenario(salted()).violations[0]
    assert (violation.check, violation.request) == ("content", 1)


def test_a_requests_other_choices_are_sent_with_it_and_numbered_last():
    result = run_scenario(config_with({"prompts": [PROMPT, [7]], "n": 2}, {"prompt_token_ids": [5, 5]}))
    assert result.violations == []
    sent = [(record.prompt_tokens, record.arrival_ns == 0) for record in result.records]
    assert sent == [(9, True), (2, False), (9, True), (1, True), (1, True)]


@pytest.mark.parametrize(
    ("request_keys", "more", "words"),
    [
        ({}, [], "needs `prompt_token_ids` or `prompts`"),
        ({"prompts": [[1], []]}, [], "prompts"),
        ({"prompt_token_ids": [1], "adapter": "a"}, [], "adapter.*does not take it"),
        ({"prompt_token_ids": [1]}, ["proxy.dispatch=together"], "dispatch.*does not take it"),
        ({"prompt_token_ids": [1], "temperature": 1}, [], "temperature.*does not take it"),
        ({"prompt_token_ids": [1], "seed": 0}, [], "seed.*does not take it"),
        (WITH_IMAGE, [], "images.*does not take it"),
        ({"prompt_token_ids": PROMPT, "pieces": [{"end": 1}]}, [], "pieces.*does not take it"),
        (WITH_IMAGE | {"prompt_token_ids": PROMPT[:4]}, VLLM, "images.0: must end before the last"),
        (WITH_IMAGE | {"images": WITH_IMAGE["images"] * 2}, VLLM, "images.1: must begin after"),
        (WITH_IMAGE | {"prompts": [[1]]}, VLLM, "takes no images"),
        (WITH_IMAGE | {"pieces": [{"end": 2}]}, VLLM, "pieces.0: must not end inside an image"),
        (WITH_IMAGE | {"pieces": [{"end": 9}]}, VLLM, "before the prompt's end at 9"),
        (WITH_IMAGE | {"pieces": [{"end": 5}], "n": 2}, VLLM, "has one choice"),
    ],
)
def test_what_cannot_be_honoured_is_refused(request_keys, more, words):
    with pytest.raises(InputError, match=words):
        config_with(request_keys, more=more)


def test_the_shrinker_can_take_away_each_thing_that_a_client_or_a_proxy_adds():
    config = config_with({"prompts": [PROMPT, [7]], "n": 2, "cache_salt": "a"})
    offered = [each.workload.requests for each in plainer_clients(config)]
    for key, plain in {"n": 1, "prompts": (), "cache_salt": None}.items():
        assert any(len(each) == 1 and getattr(each[0], key) == plain for each in offered)
    assert {each.proxy for each in plainer_proxies(config, REAL)} == {
        Proxy(like="careful"),
        Proxy(like="careful", dispatch="together"),
        Proxy(like="careful", cancels=False),
    }


def test_the_shrinker_can_take_away_sampling_images_and_pieces_and_a_shorter_prompt_keeps_those_that_fit():
    config = config_with(WITH_IMAGE | {"temperature": 1, "pieces": [{"end": 5}, {"end": 8}]}, more=VLLM)
    offered = [each.workload.requests[0] for each in plainer_clients(config)]
    for key in "temperature", "images", "pieces":
        assert not all(getattr(each, key) for each in offered)
    for length, kept in (8, (1, 1)), (5, (1, 0)), (4, (0, 0)):
        (request,) = with_request(config, 0, prompt_token_ids=tuple(PROMPT[:length])).workload.requests
        assert (len(request.images), len(request.pieces)) == kept


def test_a_note_names_only_the_proxies_that_do_all_that_the_runs_did():
    config = config_with({"prompt_token_ids": [1]})
    notes = [who_can_cause(each, REAL) for each in plainer_proxies(config, REAL)]
    assert [("example" in note, "llm-d" in note) for note in notes] == [(0, 0), (1, 0), (1, 1)]


def test_a_config_of_format_1_keeps_its_careful_proxy():
    assert migrated({"version": 1, "subject": "vllm"})["proxy"] == {"like": "careful"}
