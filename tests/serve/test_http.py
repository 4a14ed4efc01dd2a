"""The HTTP side over real sockets. The test plays the driver, so it decides what happens when."""

import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path

import openai
import pytest

from cluster.driver.session import Session
from cluster.protocol.events import ClientAbort, ClientSubmit, Drain
from cluster.protocol.workload import GREEDY, Sampling
from tests.support.inputs import write_reasoning_model
from tests.support.serving import Scripted

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
HELLO = [{"role": "user", "content": "hi"}]


@pytest.fixture
def start(caplog):
    with ExitStack() as stack:
        yield lambda *settings, **options: stack.enter_context(closing(Scripted(*settings, **options)))
    assert not [record for record in caplog.get_records("call") if record.levelname == "ERROR"]


@pytest.fixture
def server(start):
    return start()


@pytest.fixture(scope="module")
def shared():
    with closing(Scripted("engine.blocks=64")) as server:
        yield server


def exchange(server, call, tokens=b"ok", status="finished", reason="length"):
    """The item that a call submits, and what the call returns for that output."""
    with ThreadPoolExecutor(1) as threads:
        result = threads.submit(call)
        submit = server.event()
        server.deliver(submit.request, tokens, status, reason)
        return submit.item, result.result()


def item_for(server, path, body):
    item, (status, _) = exchange(server, lambda: server.call(path, body))
    assert status == 200
    return item


def stream(server, **options):
    return server.openai.completions.create(model="tiny-hybrid", prompt="a", stream=True, **options)


@pytest.mark.parametrize(
    ("path", "body", "status", "cause"),
    [
        (COMPLETIONS, b"{", 400, "not valid JSON"),
        (COMPLETIONS, b'{"prompt": "\xff"}', 400, "not valid JSON"),
        (COMPLETIONS, b'{"prompt": "\\ud800 alone"}', 400, "surrogate"),
        (COMPLETIONS, b'{"prompt": "a", "temperature": 1e999}', 400, "out of range"),
        pytest.param(COMPLETIONS, b"[" * 100_000, 400, "not valid JSON", id="nested"),
        (COMPLETIONS, b"[]", 400, "must be a JSON object"),
        (COMPLETIONS, {}, 400, "`prompt`"),
        (COMPLETIONS, {"prompt": ""}, 400, "prompt: it has no tokens"),
        (COMPLETIONS, {"prompt": [1, -1]}, 400, "prompt[1]: Expected `int` >= 0"),
        (COMPLETIONS, {"prompt": [1, 257]}, 400, "257 is outside the model's vocabulary"),
        (COMPLETIONS, {"prompt": ["a", "b"]}, 400, "a batch is not supported"),
        (COMPLETIONS, {"prompt": "a", "max_tokens": 0}, 400, "max_tokens: Expected `int` >= 1"),
        (COMPLETIONS, {"prompt": "a", "max_tokens": 10**30}, 400, "context of 8192"),
        (COMPLETIONS, {"prompt": "a", "top_p": 0}, 400, "top_p"),
        (COMPLETIONS, {"prompt": "a", "seed": 1 << 63}, 400, "seed"),
        (COMPLETIONS, {"prompt": "a", "stop": ""}, 400, "stop[0]"),
        (COMPLETIONS, {"prompt": "a", "stop_token_ids": [999]}, 400, "stop_token_ids: token id 999"),
        (COMPLETIONS, {"prompt": "a", "n": 2}, 400, "n: is not supported on this route, except as 1"),
        (COMPLETIONS, {"prompt": "a", "prompt_logprobs": 0}, 400, "prompt_logprobs: is not supported"),
        (COMPLETIONS, {"prompt": "a", "min_tokens": 17}, 400, "min_tokens: is more than the 16"),
        (COMPLETIONS, {"prompt": "a", "suffix": "b"}, 400, "suffix: is not supported"),
        (COMPLETIONS, {"prompt": "a", "stream_options": {}}, 400, "needs `stream: true`"),
        (COMPLETIONS, {"prompt": "a", "return_routed_experts": True}, 400, "`capture_experts: true`"),
        (COMPLETIONS, {"prompt": "a", "routed_experts_prompt_start": 2}, 400, "lies past the prompt"),
        (CHAT, {"messages": HELLO, "chat_template_kwargs": {"tokenize": False}}, 400, "cannot set tokenize"),
        (CHAT, {"messages": HELLO, "chat_template_kwargs": "x"}, 400, "chat_template_kwargs"),
        (COMPLETIONS, {"prompt": "a", "model": "gpt"}, 404, "has tiny-hybrid, not gpt"),
        (COMPLETIONS, {"prompt": "a" * 8192}, 400, "exceed the model's context of 8192"),
        (COMPLETIONS, {"prompt": "a" * 2000}, 400, "but the pool has 64"),
        (COMPLETIONS, {"prompt": "a" * (3 << 20)}, 413, "limit of 1048576 bytes"),
        (COMPLETIONS, None, 405, "GET /v1/completions"),
        ("/v1/embeddings", {}, 404, "POST /v1/embeddings"),
        ("/v1/models/gpt", None, 404, "not gpt"),
        (CHAT, {"messages": []}, 400, "messages"),
        (CHAT, {"messages": [{"role": "tool", "content": ""}]}, 400, "messages[0].role"),
        (CHAT, {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, 400, "'image_url'"),
        (CHAT, {"messages": [{"role": "user", "content": "a" * 9000}]}, 400, "messages: 9018 prompt"),
        (CHAT, {"messages": HELLO, "tools": [{}]}, 400, "tools: is not supported"),
        (CHAT, {"messages": HELLO, "max_tokens": 1, "max_completion_tokens": 2}, 400, "differs"),
    ],
)
def test_a_bad_request_is_told_the_cause_and_never_reaches_the_driver(shared, path, body, status, cause):
    given, error = shared.error(path, body)
    assert given == status
    assert cause in error["message"]
    assert shared.events.empty()


def test_parameters_reach_the_driver(shared):
    body = {"prompt": [[5, 6]], "max_tokens": 3, "temperature": 0.5, "top_p": 0.9, "seed": -7}
    item = item_for(shared, COMPLETIONS, body | {"stop_token_ids": [9]})
    assert (item.prompt, item.max_tokens, item.stop_tokens) == ((5, 6), 3, (9, 256))
    assert item.sampling == Sampling(0.5, 0.9, -7)
    item = item_for(shared, COMPLETIONS, {"prompt": ["é"], "temperature": 0, "ignore_eos": True})
    assert (item.prompt, item.max_tokens, item.stop_tokens, item.sampling) == ((0xC3, 0xA9), 16, (), GREEDY)


def test_nulls_and_values_that_change_nothing_are_taken(shared):
    idle = {"n": 1, "logprobs": False, "stop": None, "suffix": None, "repetition_penalty": 1.0, "user": "me"}
    assert item_for(shared, COMPLETIONS, {"prompt": "a"} | idle).prompt == (97,)


def test_each_request_without_a_seed_gets_a_fresh_one(shared):
    first, second = (
        item_for(shared, COMPLETIONS, {"prompt": "a", "temperature": 1}).sampling for _ in range(2)
    )
    assert first.seed != second.seed


def test_a_request_with_no_temperature_is_greedy(shared):
    assert item_for(shared, COMPLETIONS, {"prompt": "a"}).sampling.temperature == 0


def test_a_chat_goes_through_the_template_and_may_fill_the_pool(shared):
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    body = {"messages": [{"role": "developer", "content": parts}, *HELLO]}
    item = item_for(shared, CHAT, body)
    assert bytes(item.prompt) == b"system: a\nb\nuser: hi\nassistant: "
    assert "the pool has 64" in shared.error(CHAT, body | {"max_tokens": item.max_tokens + 1})[1]["message"]
    assert item_for(shared, CHAT, body | {"max_completion_tokens": 7}).max_tokens == 7


def test_a_stream_splits_no_character_and_hides_the_stop_token(shared):
    def call():
        return list(stream(shared, extra_body={"stop_token_ids": [33]}))

    _, chunks = exchange(shared, call, "é\u2028🙂!".encode(), reason="stop")
    assert [chunk.choices[0].text for chunk in chunks if chunk.choices[0].text] == ["é", "\u2028", "🙂"]
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * 9 + ["stop"]  # one a token


def test_a_message_is_taken_as_the_official_client_echoes_it(shared):
    echoed = {"role": "assistant", "content": "b", "refusal": None, "annotations": [], "tool_calls": []}
    item = item_for(shared, CHAT, {"messages": [echoed], "add_special_tokens": False})
    assert bytes(item.prompt) == b"assistant: b\nassistant: "


def test_no_stop_string_counts_within_min_tokens(server):
    def call():
        return list(stream(server, stop="b", extra_body={"min_tokens": 3}))

    _, chunks = exchange(server, call, b"abcdbe")
    assert "".join(chunk.choices[0].text for chunk in chunks) == "abcd"


def test_the_models_are_listed_only_while_completions_are_served(server):
    server.http_thread.call(server.gateway.halt, "starting", "the workers are starting")
    assert server.error("/v1/models")[0] == server.error(COMPLETIONS, {"prompt": "a"})[0] == 503


def test_a_stop_string_ends_the_request_as_finished(server):
    def call():
        return list(stream(server, stop="END", stream_options={"include_usage": True}))

    _, (*chunks, last) = exchange(server, call, b"an EN END more", status=None)
    assert "".join(chunk.choices[0].text for chunk in chunks) == "an EN "
    assert (chunks[-1].choices[0].finish_reason, last.usage.completion_tokens) == ("stop", 9)
    assert server.event() == ClientAbort(0, stop_string=True)


@pytest.mark.parametrize(("status", "cause"), [("failed", "a lost load"), ("aborted", "injected fault")])
@pytest.mark.parametrize("tokens", [b"", b"some"])
def test_a_request_that_is_cut_short_is_an_error_even_in_mid_stream(shared, status, cause, tokens):
    with pytest.raises(openai.APIError, match=cause) as raised:
        exchange(shared, lambda: list(stream(shared)), tokens, status, "a lost load")
    assert isinstance(raised.value, openai.InternalServerError) == (not tokens)
    _, (code, error) = exchange(shared, lambda: shared.error(COMPLETIONS, {"prompt": "a"}), tokens, status)
    assert (code, error["code"]) == (500, f"request_{status}")


@pytest.mark.parametrize(("streamed", "tokens"), [(False, b""), (False, b"ab"), (True, b""), (True, b"ab")])
def test_a_client_that_hangs_up_is_an_abort(shared, streamed, tokens):
    with shared.send({"prompt": "a", "stream": streamed}) as connection:
        request = shared.event().request
        shared.deliver(request, tokens)
        if streamed and tokens:
            assert connection.recv(12) == b"HTTP/1.1 200"
    assert shared.event() == ClientAbort(request)


def test_a_client_that_hangs_up_in_mid_body_submits_nothing(server):
    server.send({"prompt": "half"}, missing_bytes=10).close()
    assert item_for(server, COMPLETIONS, {"prompt": "a"}).prompt == (97,)
    assert len(server.experiment.items) == 1


def test_a_full_queue_refuses_until_the_driver_ends_a_request(start):
    server = start(max_requests=1)
    with server.send({"prompt": "a"}):
        assert isinstance(server.event(), ClientSubmit)
    assert server.event() == ClientAbort(0)
    status, error = server.error(COMPLETIONS, {"prompt": "b"})
    assert (status, error["code"]) == (429, "queue_full")
    server.deliver(0, status="aborted")
    assert item_for(server, COMPLETIONS, {"prompt": "c"}).prompt == (99,)


def test_a_reader_that_stalls_holds_up_no_other_request_and_not_the_exit(monkeypatch):
    monkeypatch.setattr("cluster.serve.http_thread._LAST_READS_S", 0)
    server = Scripted(max_requests=1)
    with server.send({"prompt": "a", "stream": True, "stop": "!"}) as stalled, closing(server):
        server.deliver(server.event().request, b"a" * 50_000 + b"!")  # more events than sockets buffer
        assert server.event() == ClientAbort(0, stop_string=True)
        server.deliver(0, status="finished", reason="stop")
        assert stalled.recv(12) == b"HTTP/1.1 200"
        assert item_for(server, COMPLETIONS, {"prompt": "b"}).prompt == (98,)


def test_a_drain_refuses_new_requests_and_answers_the_open_ones(server):
    with server.send({"prompt": "a"}) as connection:
        request = server.event().request
        server.http_thread.call(server.gateway.drain)
        assert server.event() == Drain()
        assert server.error(COMPLETIONS, {"prompt": "b"})[0] == server.error("/health")[0] == 503
        server.deliver(request, b"ok", "finished", "length")
        assert connection.recv(12) == b"HTTP/1.1 200"


def test_a_halt_fails_open_and_later_requests_and_the_health_check(server):
    with server.send({"prompt": "a"}) as connection:
        server.event()
        server.http_thread.call(server.gateway.halt, "violation", "a slot was wrong")
        assert connection.recv(12) == b"HTTP/1.1 503"
    for status, error in (server.error(COMPLETIONS, {"prompt": "b"}), server.error("/health")):
        assert (status, error["code"], error["message"]) == (503, "violation", "a slot was wrong")


def test_the_key_guards_the_api_and_not_the_probes(start):
    server = start(key="sesame")
    guarded = [(COMPLETIONS, {"prompt": "a"}), (CHAT, {}), ("/v1/models", None), ("/v1/models/x", None)]
    for path, body in guarded:
        assert [server.error(path, body, key)[0] for key in ("", "sesam", "sésame")] == [401] * 3
    assert server.call("/health", key="")[0] == server.call("/metrics", key="")[0] == 200
    assert server.openai.models.retrieve("tiny-hybrid").id == "tiny-hybrid"


@pytest.mark.parametrize(
    ("body", "start_at"),
    [
        ({}, 0),
        ({"routed_experts_prompt_start": 2}, 2),
        ({"return_routed_experts": False}, None),
        ({"stream": True}, None),
        ({"stream": True, "routed_experts_prompt_start": 0}, 0),
    ],
)
def test_experts_need_no_switch_in_the_request_as_in_vllm(start, body, start_at):
    server = start("model=tiny-moe", "capture_experts=true")
    item, (_, text) = exchange(server, lambda: server.call(COMPLETIONS, {"prompt": "abc"} | body))
    assert (item.experts_from, "routed_experts" in text) == (start_at, start_at is not None)


def test_a_server_that_captures_no_experts_takes_their_start(shared):
    assert (
        item_for(shared, COMPLETIONS, {"prompt": "abc", "routed_experts_prompt_start": 2}).experts_from
        is None
    )


@pytest.mark.parametrize("key", ["reasoning", "reasoning_content"])
def test_reasoning_and_chat_template_kwargs_reach_the_template(start, tmp_path, key):
    server = start(f"model={write_reasoning_model(tmp_path)}")
    messages = [*HELLO, {"role": "assistant", "content": None, key: "hmm"}, *HELLO]
    item = item_for(server, CHAT, {"messages": messages, "chat_template_kwargs": {"opening": "<t>"}})
    assert bytes(item.prompt) == b"[user]hi[assistant]<t>hmm</t>[user]hi[assistant]<t>"


def test_a_requests_clock_starts_before_its_prompt_is_tokenized(server, monkeypatch):
    encode, tokenized_ns = server.experiment.tokenizer.encode, []
    monkeypatch.setattr(
        server.experiment.tokenizer,
        "encode",
        lambda *given: tokenized_ns.append(time.monotonic_ns()) or encode(*given),
    )
    sent_ns = time.monotonic_ns()
    with closing(server.send({"prompt": "a"})):
        submit = server.event()
    assert sent_ns < submit.arrival_ns < tokenized_ns[-1]
    session = Session(server.experiment.config, server.experiment.layout, None)
    session.handle(time.monotonic_ns(), submit)
    assert session.records[0].arrival_ns == submit.arrival_ns


FIRST_REQUEST = """
import sys, threading
from tests.support.serving import Scripted

server = Scripted(f"model={sys.argv[1]}")
server.call("/health")
before = set(sys.modules)
threading.Thread(target=lambda: server.deliver(server.event().request, b"ok", "finished", "length")).start()
body = {"messages": [{"role": "user", "content": "hi"}], "stream": True}
status, _ = server.call("/v1/chat/completions", body)
print(status, *sorted(set(sys.modules) - before))
"""


def test_the_first_request_waits_for_no_import(tmp_path):
    command = [sys.executable, "-c", FIRST_REQUEST, write_reasoning_model(tmp_path)]
    assert subprocess.check_output(command, text=True, cwd=Path(__file__).parents[2]).split() == ["200"]
