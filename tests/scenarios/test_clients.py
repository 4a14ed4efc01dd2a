"""Cache salts, several choices and the proxy's settings, on the built-in engine."""

import json

import pytest

from cluster.config.file import load_config
from cluster.config.migrations import migrated
from cluster.engine.sequence import Sequence
from cluster.protocol.errors import InputError
from cluster.protocol.proxy import Proxy
from cluster.protocol.workload import ANYONE
from cluster.search.moves import plainer_clients
from cluster.search.trial import run_scenario
from cluster.subjects.proxies import plainer_proxies, who_can_cause

PROMPT = [1, 2, 3, 4, 5, 6, 7, 0, 1]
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


def test_a_note_names_only_the_proxies_that_do_all_that_the_runs_did():
    config = config_with({"prompt_token_ids": [1]})
    notes = [who_can_cause(each, REAL) for each in plainer_proxies(config, REAL)]
    assert [("example" in note, "llm-d" in note) for note in notes] == [(0, 0), (1, 0), (1, 1)]


def test_a_config_of_format_1_keeps_its_careful_proxy():
    assert migrated({"version": 1, "subject": "vllm"})["proxy"] == {"like": "careful"}
