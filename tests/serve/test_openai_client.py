"""The official client against `kvrig serve` on Ray, and the ways in which a server ends."""

import base64
import io
import os
import signal
import socket
import sys
from contextlib import closing

import numpy as np
import openai
import pytest

from cluster import api
from tests.support.command import read_lines, read_summary
from tests.support.live import wait_for
from tests.support.serving import Served

MODEL, KEY = "tiny-moe", "open-sesame"
PROMPT = "A prompt that is long enough to fill several blocks of the cache."
CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Héllo 🙂"}]
SEEDED = {"temperature": 0.9, "top_p": 0.8, "seed": 5, "max_tokens": 40}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    settings = (f"model={MODEL}", "capture_experts=true")
    with closing(Served(tmp_path_factory.mktemp("serve"), *settings, key=KEY)) as server:
        yield server
        server.run.process.terminate()
        assert server.exit_status() == 0, server.output  # so every answer and row matched the reference
        assert not [path for path in server.folder.iterdir() if KEY.encode() in path.read_bytes()]


def complete(server, prompt=PROMPT, extra=None, **options):
    extra_body = {"ignore_eos": True, "return_token_ids": True} | (extra or {})
    return server.openai.completions.create(model=MODEL, prompt=prompt, extra_body=extra_body, **options)


def test_the_model_is_listed(server):
    assert [model.id for model in server.openai.models.list()] == [MODEL]


def test_a_completion_is_the_same_streamed_or_not_and_from_text_or_tokens(server):
    whole = complete(server, **SEEDED)
    (choice,) = whole.choices
    assert choice.text == bytes(token for token in choice.token_ids if token < 256).decode(errors="replace")
    assert choice.finish_reason == "length"
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (len(PROMPT), 40)
    usage = {"stream": True, "stream_options": {"include_usage": True}}
    *chunks, last = complete(server, list(PROMPT.encode()), **SEEDED, **usage)
    assert "".join(chunk.choices[0].text for chunk in chunks) == choice.text
    assert (chunks[-1].choices[0].finish_reason, last.usage.total_tokens) == (
        "length",
        whole.usage.total_tokens,
    )


def test_a_chat_is_the_same_streamed_or_not(server):
    asked = {"model": MODEL, "messages": CHAT, "extra_body": {"ignore_eos": True}, **SEEDED}
    whole = server.openai.chat.completions.create(**asked)
    message = whole.choices[0].message
    assert (whole.object, message.role, whole.usage.completion_tokens) == ("chat.completion", "assistant", 40)
    *chunks, last = server.openai.chat.completions.create(
        **asked, stream=True, stream_options={"include_usage": True, "continuous_usage_stats": True}
    )
    assert [chunk.choices[0].delta.role for chunk in chunks[:2]] == ["assistant", None]
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == message.content
    assert (chunks[0].usage.completion_tokens, last.usage.total_tokens) == (1, whole.usage.total_tokens)


def test_a_stop_string_cuts_the_text_and_counts_as_finished(server):
    text = complete(server, **SEEDED).choices[0].text
    stop = next(character for character in text[5:] if character.isascii())
    stops = server.metric("vllm:request_success_total", finished_reason="stop")
    cut = complete(server, **SEEDED | {"max_tokens": 8000}, stop=[stop]).choices[0]
    assert (cut.text, cut.finish_reason) == (text.partition(stop)[0], "stop")
    wait_for(lambda: not server.metric("kvrig:requests_open"), "the driver to end it")
    assert server.metric("vllm:request_success_total", finished_reason="stop") == stops + 1


def test_routed_experts_come_unless_declined(server):
    def rows(choice):
        return np.load(io.BytesIO(base64.b64decode(choice.routed_experts)))

    declined = complete(server, extra={"return_routed_experts": False}, **SEEDED)
    assert "routed_experts" not in declined.choices[0].model_extra
    whole = rows(complete(server, **SEEDED).choices[0])
    assert whole.shape == (len(PROMPT) + 39, 2, 2)
    *_, last = complete(server, extra={"routed_experts_prompt_start": 20}, stream=True, **SEEDED)
    assert np.array_equal(rows(last.choices[0]), whole[20:])
    with pytest.raises(openai.BadRequestError, match="lies past the prompt"):
        complete(server, extra={"routed_experts_prompt_start": len(PROMPT) + 1})


def test_metrics_count_what_was_served(server):
    growth = {
        "vllm:prompt_tokens_total": len(PROMPT),
        "vllm:generation_tokens_total": 5,
        "vllm:prefix_cache_hits_total": 64,
        "vllm:time_to_first_token_seconds_count": 1,
        "vllm:request_generation_tokens_sum": 5,
    }
    complete(server, max_tokens=1)
    before = {name: server.metric(name, model_name=MODEL) for name in growth}
    complete(server, max_tokens=5)
    assert {name: server.metric(name) - before[name] for name in growth} == growth


def test_a_cache_salt_keeps_a_prompts_kv_from_other_tenants(server):
    answers = [complete(server, extra={"cache_salt": salt}, max_tokens=2) for salt in ("a", "b", "a")]
    assert [each.usage.prompt_tokens_details.cached_tokens > 0 for each in answers] == [False, False, True]
    assert len({each.choices[0].text for each in answers}) == 1


def test_min_tokens_bars_the_stop_token_that_log_probabilities_still_show(server):
    free = complete(server, max_tokens=4, logprobs=3).choices[0]
    first, likeliest = free.token_ids[0], free.logprobs.token_logprobs[0]
    assert likeliest == max(free.logprobs.top_logprobs[0].values()) < 0
    held = complete(server, extra={"stop_token_ids": [first], "min_tokens": 5}, max_tokens=8, logprobs=0)
    assert first not in held.choices[0].token_ids[:5] and held.usage.completion_tokens > 5
    assert held.choices[0].logprobs.token_logprobs[0] < likeliest
    assert held.usage.prompt_tokens_details.cached_tokens >= 48
    chat = server.openai.chat.completions.create(
        model=MODEL, messages=CHAT, max_tokens=3, logprobs=True, top_logprobs=2
    )
    for entry in chat.choices[0].logprobs.content:
        best, second = entry.top_logprobs
        assert entry.logprob == best.logprob > second.logprob


def test_gauges_follow_a_running_request_and_its_check(server):
    with complete(server, max_tokens=6000, stream=True):
        wait_for(lambda: server.metric("vllm:num_requests_running") == 1, "a running request")
        assert server.metric("vllm:num_requests_waiting") == 0
    gauges = "vllm:num_requests_running", "kvrig:outputs_unchecked"
    wait_for(lambda: not any(map(server.metric, gauges)), "its end and its check")


def test_bad_requests_do_not_disturb_an_open_stream(server):
    expected = complete(server, **SEEDED).choices[0].text
    stream = complete(server, **SEEDED, stream=True)
    for prompt, cause in (("a" * 9000, "context"), ("a" * (2 << 20), "limit"), ([1.5], "prompt")):
        with pytest.raises(openai.APIStatusError, match=f"Error code: 4.*{cause}"):
            complete(server, prompt)
    assert "".join(chunk.choices[0].text for chunk in stream) == expected


def test_a_seed_gives_the_same_output_in_another_layout_and_a_second_signal_stops_at_once(server, tmp_path):
    layout = ("workers={colocated: 1}", "engine={block_size: 4, blocks: 64, max_batched_tokens: 7}")
    stall = "faults=[{kind: stall, request: 2, after: 2, ms: 3600000}]"
    with closing(Served(tmp_path, f"model={MODEL}", *layout, stall)) as other:
        tokens = complete(server, **SEEDED).choices[0].token_ids
        assert complete(other, **SEEDED).choices[0].token_ids == tokens
        assert complete(other, **SEEDED | {"seed": 6}).choices[0].token_ids != tokens

        stuck = complete(other, stream=True)
        other.run.process.terminate()
        other.wait_for_line("Draining")
        assert other.error("/health")[1]["code"] == "shutting_down"
        other.run.process.terminate()
        with pytest.raises(openai.APIError, match="stopped: interrupted"):
            list(stuck)
        assert other.exit_status() == 130
        rows = read_lines(other.folder / "requests.jsonl")
        assert [row["status"] for row in rows] == ["finished", "finished", "unfinished"]


def test_a_wrong_output_is_found_with_no_signal_and_ends_the_server(tmp_path):
    with closing(served_with_no_tolerance(tmp_path)) as server:
        complete(server)
        assert server.exit_status() == 1
        (row,) = read_lines(server.folder / "requests.jsonl")
        assert len(row["output_token_ids"]) == 16 and row["prompt_tail"] == PROMPT


def served_with_no_tolerance(folder):
    """The process that checks outputs inherits the server's `sys.path`."""
    impossible = "from cluster.protocol.scores import *; TOLERANCES['float32'] = Tolerance(-1, -1)"
    (folder / "sitecustomize.py").write_text(impossible)
    script = f"import sys; sys.path.insert(0, {str(folder)!r}); from cluster.cli.main import main; main()"
    return Served(folder, f"model={MODEL}", "workers={colocated: 1}", command=[sys.executable, "-c", script])


def test_ctrl_c_finishes_open_requests_and_checks_their_output(tmp_path):
    with closing(served_with_no_tolerance(tmp_path)) as server:
        stream = complete(server, max_tokens=300, stream=True)
        os.killpg(server.run.process.pid, signal.SIGINT)  # as a terminal does
        assert sum(len(chunk.choices[0].token_ids) for chunk in stream) == 300
        assert server.exit_status() == 1
        (violation,) = read_summary(server.folder)["violations"]
        assert (violation["check"], violation["request"]) == ("output", 0)


def test_a_violation_fails_the_open_requests_and_ends_the_server(tmp_path):
    with closing(Served(tmp_path, f"model={MODEL}", "faults=[{kind: corrupt, request: 1}]")) as server:
        bystander = complete(server, "another", max_tokens=8000, stream=True)
        with pytest.raises(openai.InternalServerError, match="`content` violation"):
            complete(server)
        with pytest.raises(openai.APIError, match="`content` violation"):
            list(bystander)
        assert server.exit_status() == 1
        assert read_summary(server.folder)["violations"][0]["request"] == 1


def test_what_cannot_be_served_is_refused_before_anything_starts(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        options = {"port": taken.getsockname()[1], "out": tmp_path / "run"}
        with pytest.raises(api.InputError, match="already in use; try another --port"):
            api.serve("demo", ["engine.blocks=8"], **options)  # too few for its workload, which is not run
        with pytest.raises(api.InputError, match="--set runtime=ray"):
            api.serve("demo", ["runtime=sim"], **options)
        with pytest.raises(api.InputError, match="--api-key"):
            api.serve("demo", api_key="", **options)
    assert not options["out"].exists()
