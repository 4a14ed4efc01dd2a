"""A story has the delay that led to its violation, and goes on to the harm."""

import re

import pytest

from cluster.config.file import load_config
from cluster.protocol.errors import whole_words
from cluster.search.harm import whole_story
from cluster.search.trial import try_scenario


def story_of(name, *overrides, deadline=None):
    repro = load_config(name, overrides)
    return whole_story(repro, try_scenario(repro).violation, deadline)


def test_a_race_is_followed_to_the_read_that_it_spoils_and_to_the_output():
    text = "\n".join(story_of("free-before-step-ends"))
    assert re.search(r"(?s)race violation.*queues a forward pass.*content violation.*harm", text)
    assert "request 2 has read the KV of request 0 in place of its own. Its output token 2 is" in text


def test_a_story_gives_the_length_of_a_fault_and_names_a_late_message():
    fault, delay = "{kind: stall, when: queued, ms: 1500}", "{message: release, ms: 2500}"
    story = story_of("zero-by-token-range", f"faults=[{fault}]", f"cost.delays=[{delay}]")
    assert "release messages that are late by 2.5 s" in story[0]
    assert any("FAULT stall" in line and "lasts 1.5 s" in line for line in story)


def test_a_story_says_which_requests_share_a_prefix():
    prompts = [[1, 2, 3, 4, 5, 6], [1, 2, 3, 4, 5, 7]]
    requests = [{"prompt_token_ids": each, "max_tokens": 4, "at_ms": n} for n, each in enumerate(prompts)]
    corrupt = "faults=[{kind: corrupt, when: decode, request: 1}]"
    story = story_of(
        "demo", "runtime=sim", "engine.block_size=4", f"workload={{requests: {requests}}}", corrupt
    )
    (line,) = [line for line in story if "shares" in line]
    assert "request 1 arrives" in line and line.endswith("shares 5 tokens of prefix with request 0")


def test_no_run_is_made_for_a_story_once_the_time_is_up():
    assert story_of("store-after-preempt", deadline=0) is None


@pytest.mark.parametrize(
    ("longest", "shown"),
    [(8, "one two ..."), (7, "one two ..."), (6, "one ..."), (13, "one two\nthree")],
)
def test_a_long_text_is_cut_between_words(longest, shown):
    assert whole_words("one two\nthree", longest) == shown
