"""Prompts that span columns, requests that depend on others, nested traces, and `workload.columns`."""

import json

import pytest
from msgspec.structs import replace

from cluster.config.file import with_values
from cluster.protocol.errors import InputError
from cluster.runtime.launch import launch
from cluster.search.trial import with_inline_requests
from tests.support.inputs import experiment, write, write_reasoning_model

SECOND = 10**9
NOTE = "The ferry leaves the north pier at seven and returns at noon, unless the wind is over force six. " * 3


@pytest.fixture
def load(tmp_path):
    def loaded(content, name="w.jsonl", model="tiny-dense", **keys):
        text = content if isinstance(content, str) else "\n".join(map(json.dumps, content))
        return experiment(
            {"file": write(tmp_path, name, text), **keys}, model=model, workers={"colocated": 1}
        )

    return loaded


def says(role, content, **more):
    return {"role": role, "content": content, **more}


def texts(loaded):
    return [loaded.tokenizer.decode(item.prompt) for item in loaded.items]


def shapes(loaded):
    return [(item.at_ns / SECOND, len(item.prompt), item.max_tokens) for item in loaded.items]


def run(loaded):
    result = launch(loaded)
    assert not result.violations
    return result.records


@pytest.mark.parametrize(
    ("row", "text"),
    [
        ({"instruction": "Shorten this.", "input": NOTE}, f"Shorten this.\n\n{NOTE}"),
        ({"instruction": "Name a lake.", "input": ""}, "Name a lake."),
        ({"question": "When?", "context": NOTE}, f"{NOTE}\n\nWhen?"),
        (
            {"system": "Be brief.", "messages": [says("user", "Hi")]},
            "system: Be brief.\nuser: Hi\nassistant: ",
        ),
        (
            {"conversation": [says("user", "A hill?"), says("assistant", "Snowdon.")]},
            "user: A hill?\nassistant: ",
        ),
    ],
)
def test_a_prompt_is_read_from_all_its_columns(load, row, text):
    loaded = load([row])
    assert texts(loaded) == [text] and len(loaded.notices) == 1


def test_a_system_column_is_a_shared_prefix(load):
    asked = (("When does it leave?", 0), ("When is it back?", 5))
    rows = [{"system_prompt": NOTE, "prompt": text, "relative_timestamp": at} for text, at in asked]
    assert [(each.prompt_tokens, each.prefix_hit) for each in run(load(rows))] == [(312, 0), (309, 288)]


def test_a_system_turn_is_no_request_and_leads_the_others(load):
    turns = [{"role": "system", "text": "Be brief."}, {"text": "Open?"}, {"text": "Tomorrow?"}]
    as_column = [{"session_id": "s", "system": "Be brief.", "text_input": each["text"]} for each in turns[1:]]
    for rows in [{"session_id": "s", "turns": turns}], as_column:
        first, second = texts(load(rows))
        assert first == "Be brief.\n\nOpen?" and second.startswith(first) and second.count("Be brief.") == 1


def test_a_turn_with_an_unknown_role_is_refused(load):
    with pytest.raises(InputError, match="line 1: turn 1 has the role 'sytem'"):
        load([{"turns": [{"role": "sytem", "text": "Be brief."}, {"text": "Open?"}]}])


@pytest.mark.parametrize("key", ["reasoning_content", "reasoning"])
def test_reasoning_and_variables_reach_the_chat_template(load, tmp_path, key):
    chat = [says("user", "Depth?"), says("assistant", None, **{key: "r" * 300}), says("tool", "9 m")]
    rows = [{"messages": chat}, {"messages": chat, "chat_template_kwargs": {"opening": "<t>"}}]
    assert [len(item.prompt) for item in load(rows, model=write_reasoning_model(tmp_path)).items] == [
        350,
        353,
    ]


def test_a_recorded_reply_is_as_long_as_its_reasoning_and_its_text(load):
    [item] = load([{"messages": [says("user", "Hi"), says("assistant", "Yes", reasoning="Hmm..")]}]).items
    assert item.max_tokens == 8


def test_every_column_and_message_key_that_is_not_used_is_named(load):
    rows = [
        {"text": "Hi", "Top K": 5, "empty": None},
        {"prompt": "Hi", "text": "Shadowed", "delay": 5},
        {"body": {"messages": [says("user", "Hi", weight=0, name="ann")], "seed": 1}},
    ]
    assert load(rows).notices[1:] == ("w.jsonl: did not use Top K, text, delay, messages.weight, seed",)


SESSION = [
    {"session_id": "s", "input_length": 64, "output_length": 400},
    {"session_id": "s", "input_length": 20, "output_length": 44, "delay": 1000},
    {"session_id": "s", "input_length": 20, "output_length": 4},
]


def test_a_turns_reply_is_part_of_the_next_turns_prefix(load):
    records = run(load(SESSION))
    assert [(each.prompt_tokens, each.prefix_hit) for each in records] == [(64, 0), (484, 448), (548, 512)]


def test_replies_hit_in_text_sessions_chats_and_synthetic_turns(load):
    chat = [says("user", "Hi"), says("assistant", "r" * 100), says("user", "More")]
    synthetic = {"synthetic": {"requests": 2, "prompt_tokens": 20, "output_tokens": 100}, "turns": 2}
    for loaded in (
        load([{"turns": ["q" * 20, "More"], "output_length": 100}]),
        load([{"messages": chat}], turns=2),
        experiment(synthetic, workers={"colocated": 1}),
    ):
        assert run(loaded)[-1].prefix_hit == 112


def test_a_turn_that_is_sent_early_holds_only_what_has_been_answered(load):
    records = run(load([SESSION[0] | {"timestamp": 0}, SESSION[2] | {"timestamp": 2000}]))
    answered = sum(time <= 2 * SECOND for time in records[0].token_ns)
    assert 64 < records[1].prefix_hit <= 64 + answered < 448 and records[1].prompt_tokens == 484


def test_a_repro_holds_the_prompts_that_were_sent(load):
    loaded = load(SESSION)
    first, second, third = run(loaded)
    fixed = with_values(loaded.config, {"search.vary": ["faults"]})
    prompt = list(with_inline_requests(replace(loaded, config=fixed)).workload.requests[2].prompt_token_ids)
    assert (prompt[64:464], prompt[484:528]) == (first.tokens, second.tokens) and len(
        prompt
    ) == third.prompt_tokens


def agent(name, *wait_for, output=4, **more):
    lengths = {"input_length": 100, "output_length": output}
    return {"request_id": name, "timestamp": 0, "wait_for": wait_for, **lengths, **more}


@pytest.mark.parametrize("keys", [{}, {"concurrency": 1, "passes": 2}])
def test_a_request_waits_for_all_that_it_names(load, keys):
    rows = [
        agent("root", output=200),
        agent("join", "a", "b", timestamp=None, delay=500, tool_wait_ms=250),
        agent("a", "root", tool_wait_ms=3000),
        agent("b", "root", output=300),
    ]
    loaded = load(rows, **keys)
    root, join, a, b = run(loaded)[-4:]
    assert (a.arrival_ns - root.end_ns, b.arrival_ns - root.end_ns) == (3 * SECOND, 0)
    assert join.arrival_ns - max(a.end_ns, b.end_ns) == 0.75 * SECOND and len(loaded.notices) == 1


def test_requests_that_fan_out_let_no_further_client_start(load):
    root, a, b, later = run(
        load([agent("root"), agent("a", "root"), agent("b", "root"), agent("later")], concurrency=1)
    )
    assert a.arrival_ns == b.arrival_ns == root.end_ns and later.arrival_ns == max(a.end_ns, b.end_ns)


def test_a_request_cannot_wait_for_a_row_that_is_not_used(load):
    loaded = load([agent("a"), agent("b", "a", timestamp=5000)], start_s=1)
    assert len(run(loaded)) == 1 and loaded.notices[1].endswith("not among those used: 1")


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ([agent("a", "b"), agent("b", "a")], "waits for itself"),
        ([agent("a"), agent("a"), agent("b", "a")], "line 3: wait_for names 'a', the request_id of several"),
        ([agent("a"), agent("b", "a", tool_wait_ms=-1)], "line 2: tool_wait_ms must be from 0"),
    ],
)
def test_waits_that_cannot_be_kept_are_refused(load, rows, cause):
    with pytest.raises(InputError, match=cause):
        load(rows)


def test_fractions_beside_hash_ids_need_a_unit(load):
    rows = [{"timestamp": at, "input_length": 9, "output_length": 4, "hash_ids": [0]} for at in (0.0, 1.25)]
    with pytest.raises(InputError, match=r"workload\.time_unit"):
        load(rows)
    assert shapes(load(rows, time_unit="s"))[1][0] == 1.25


def weka(*requests, **more):
    return {"block_size": 64, "hash_id_scope": "local", "requests": requests, **more}


def call(time, tokens, block=64):
    return {"t": time, "in": tokens, "out": 8, "hash_ids": list(range(tokens // block))}


def test_a_nested_trace_gives_its_requests_and_their_hits(load):
    records = run(load([weka(call(0, 128), call(6.5, 256))]))
    assert [(r.arrival_ns / SECOND, r.prompt_tokens, r.prefix_hit) for r in records] == [
        (0, 128, 0),
        (6.5, 256, 128),
    ]


def test_subagents_are_timed_from_their_start_or_from_the_traces(load):
    subagents = [{"t": 10, "requests": requests} for requests in ([call(1, 70, 32)], [call(12, 99, 32)], [])]
    assert shapes(load([weka(call(0, 64, 32), *subagents, block_size=32)])) == [
        (0, 64, 8),
        (11, 70, 8),
        (12, 99, 8),
    ]


@pytest.mark.parametrize(("scope", "hit"), [("local", 0), ("global", 128)])
def test_hash_ids_of_two_nested_traces_are_the_same_only_if_global(load, scope, hit):
    rows = [weka(call(time, 150), hash_id_scope=scope) for time in (0, 5)]
    assert run(load(rows))[1].prefix_hit == hit


@pytest.mark.parametrize(
    "table",
    [
        "time,prompt_len,completion_len\n0,30,4\n2,20,5",
        "My log\nmodel;n in;n out\nllama;30;4\nqwen;20;5",
        "time in out\n0 30 4\n2 20 5",
        "0\t30\t4\n2\t20\t5",
    ],
)
def test_a_table_in_a_text_file_is_not_taken_for_prompts(load, table):
    with pytest.raises(InputError, match=r"workload\.columns"):
        load(table, "w.txt")


@pytest.mark.parametrize(
    "text", ["Add 1, 2, 3\nSum 4, 5, 6", "Hello, you\nBye, now", "Count to 3\nCount to 4"]
)
def test_prompts_with_commas_and_numbers_are_no_table(load, text):
    assert texts(load(text, "w.txt")) == text.splitlines()


@pytest.mark.parametrize("name", ["w.csv", "w.txt"])
def test_columns_map_a_log_and_a_row_with_no_output_is_noted(load, name):
    table = "ts,input_tokens,output_tokens,status\n0,120,8,ok\n1.5,64,0,cut\n2,,,refused\n4,300,12,ok"
    loaded = load(table, name, columns={"time": "ts", "prompt_tokens": "input_tokens"})
    assert shapes(loaded) == [(0, 120, 8), (1.5, 64, 1), (4, 300, 12)]
    assert [notice.removeprefix(f"{name}: ") for notice in loaded.notices[1:]] == [
        "left out 1 failed requests, which have no tokens",
        "rows with no output, which ask for one token: 1",
        "did not use status",
    ]


def test_columns_reach_into_objects_and_a_times_name_gives_its_unit(load):
    rows = [{"startMs": at, "usage": {"in": 32, "out": 2, "cached": 9}, "blocks": [7]} for at in (0, 1500)]
    columns = {
        "time": "startMs",
        "prompt_tokens": "usage.in",
        "output_tokens": "usage.out",
        "hash_ids": "blocks",
    }
    loaded = load(rows, columns=columns)
    assert shapes(loaded) == [(0, 32, 2), (1.5, 32, 2)] and loaded.notices[1].endswith("not use usage.cached")
    assert tuple(loaded.items[0].prompt) == tuple(loaded.items[1].prompt)


def test_columns_can_join_a_prompt(load):
    loaded = load(
        "title,body,n\nTides,Why?,3", "w.csv", columns={"prompt": ["title", "body"], "output_tokens": "n"}
    )
    assert (texts(loaded), loaded.items[0].max_tokens, len(loaded.notices)) == (["Tides\n\nWhy?"], 3, 1)


def test_naming_a_known_traces_own_columns_changes_nothing(load):
    rows = [{"timestamp": at, "input_length": 9, "output_length": 4} for at in (0, 1500)]
    assert shapes(load(rows, columns={"time": "timestamp", "prompt_tokens": "input_length"})) == shapes(
        load(rows)
    )


@pytest.mark.parametrize(
    ("table", "columns", "cause"),
    [
        ("ts,n\n0,5", {"time": "when", "prompt_tokens": "n"}, "has no column when; it has ts, n"),
        ("ts,n\n0,5", {"prompt_tokens": "n"}, r"workload\.columns\.output_tokens"),
        ("ts,n\n0,5", {"prompt_tokens": "n", "prompt": "n"}, "set only one of"),
        ("ts,prompt,reply\n0,120,8\n1,64,2", None, "prompt holds only numbers"),
        (
            "ts,n\n45246.5,5\n45246.6,5",
            {"time": "ts", "prompt_tokens": "n", "output_tokens": "n"},
            "time_unit",
        ),
    ],
)
def test_columns_that_do_not_fit_are_refused(load, table, columns, cause):
    with pytest.raises(InputError, match=cause):
        load(table, "w.csv", columns=columns)
