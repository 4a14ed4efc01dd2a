"""Files in the shapes of aiperf, guidellm, vLLM's benchmark, OpenAI batches, Bailian and ShareGPT."""

import csv
import gzip
import io
import json
import os
import threading
import tracemalloc
from datetime import datetime

import pyarrow
import pytest
from pyarrow import parquet

from cluster.protocol.errors import InputError
from cluster.runtime.launch import launch
from tests.support.inputs import experiment, write


def says(role, content, **more):
    return {"role": role, "content": content, **more}


def batch(text, tokens):
    return {"custom_id": "r", "body": {"messages": [says("user", text)], "max_completion_tokens": tokens}}


def bailian(parent, time, tokens, ids):
    lengths = {"input_length": tokens, "output_length": 4}
    return {"chat_id": ids[-1], "parent_chat_id": parent, "timestamp": time, **lengths, "hash_ids": ids}


def talk(*turns):
    return {"conversations": [{"from": who, "value": text} for who, text in turns]}


CHAT = len("user: Hi\nassistant: ")
BAILIAN = [
    bailian(-1, 0.0, 50, [0, 1, 2, 3]),
    bailian(-1, 7.25, 40, [4, 5, 6]),
    bailian(3, 30.5, 70, [0, 1, 2, 7, 8]),
]
SHAREGPT = [talk(("human", "Hi"), ("gpt", "Hello")), talk(), talk(("gpt", "the end")), talk(("human", "Hi"))]
SESSION = [
    {"session_id": "a", "input_length": 100, "output_length": 10, "delay": None},
    {"session_id": "a", "input_length": 20, "output_length": 10, "delay": 4000},
]
FILES = {  # the rows, and each request's time in seconds, prompt tokens and output tokens
    "aiperf messages": (
        [
            {"timestamp": at, "output_length": n, "messages": [says("user", "Hi")]}
            for at, n in ((0, 3), (1500, 200))
        ],
        [(0, CHAT, 3), (1.5, CHAT, 200)],
    ),
    "aiperf single turn": (
        [
            {"text": "Hi", "output_length": 3, "timestamp": 0},
            {"text": "Bye", "output_length": 200, "timestamp": 1500},
        ],
        [(0, 2, 3), (1.5, 3, 200)],
    ),
    "aiperf multi turn": (
        [{"turns": [{"text": "Hi", "output_length": 3}, {"text": "Bye", "output_length": 5}]}],
        [(0, 2, 3), (0, 2 + 3 + 3, 5)],
    ),
    "aiperf session": (SESSION, [(0, 100, 10), (0, 130, 10)]),
    "guidellm": ([{"instruction": "Hi", "output_tokens_count": 7}], [(0, 2, 7)]),
    "vLLM custom": (
        [{"prompt": "Hi", "output_tokens": 3}, {"prompt": "Bye", "output_tokens": 200}],
        [(0, 2, 3), (0, 3, 200)],
    ),
    "OpenAI batch": ([batch("Hi", 3), batch("Hi", 200)], [(0, CHAT, 3), (0, CHAT, 200)]),
    "Bailian": (BAILIAN, [(0, 50, 4), (7.25, 40, 4), (30.5, 70, 4)]),
    "ShareGPT": (SHAREGPT, [(0, CHAT, 5), (0, CHAT, 64)]),
    "Azure 2024": (
        [
            {"TIMESTAMP": f"2024-05-13 09:00:{seconds}+00:00", "ContextTokens": 300, "GeneratedTokens": 4}
            for seconds in ("00.500000", "01")
        ],
        [(0, 300, 4), (0.5, 300, 4)],
    ),
}


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


@pytest.fixture
def load(tmp_path):
    def loaded(content, name="w.jsonl", settings=None, **keys):
        content = lines(content) if isinstance(content, list) else content
        return experiment(
            {"file": write(tmp_path, name, content), **keys}, model="tiny-dense", **settings or {}
        )

    return loaded


def as_parquet(table):
    parquet.write_table(table, buffer := io.BytesIO())
    return buffer.getvalue()


def shapes(loaded):
    return [(item.at_ns / 1e9, len(item.prompt), item.max_tokens) for item in loaded.items]


@pytest.mark.parametrize("name", FILES)
def test_each_tools_file_gives_its_requests_plain_gzipped_or_as_parquet(load, name):
    rows, expected = FILES[name]
    assert shapes(load(rows)) == expected
    assert shapes(load(gzip.compress(lines(rows).encode()), "w.jsonl.gz")) == expected
    assert shapes(load(as_parquet(pyarrow.Table.from_pylist(rows)), "w.parquet")) == expected


def test_parquet_dates_may_have_nanoseconds(load):
    times = pyarrow.array(
        [datetime(2024, 5, 13, 9, 0, second) for second in (1, 3)], pyarrow.timestamp("ns", "UTC")
    )
    table = pyarrow.table({"TIMESTAMP": times, "ContextTokens": [5, 6], "GeneratedTokens": [1, 1]})
    assert shapes(load(as_parquet(table), "w.parquet")) == [(0, 5, 1), (2, 6, 1)]


@pytest.mark.parametrize("name", ["w.csv.gz", "w.parquet"])
def test_a_damaged_archive_is_refused_by_name(load, name):
    with pytest.raises(InputError, match=f"cannot read .*{name}"):
        load(gzip.compress(b"prompt\nHi\n")[:-9], name)


@pytest.mark.parametrize(
    ("name", "content", "unit", "times"),
    [
        (
            "w.jsonl",
            [{"timestamp": t, "input_length": 9, "output_length": 4} for t in (0.0, 2.5, 60.25)],
            "s",
            [0, 2.5, 60.25],
        ),
        ("w.csv", "prompt,timestamp\nfirst,45246.5\nsecond,45246.500694", "d", [0, 60]),
    ],
)
def test_a_doubtful_time_unit_is_asked_for(load, name, content, unit, times):
    with pytest.raises(InputError, match=r"set workload\.time_unit"):
        load(content, name)
    assert [at for at, *_ in shapes(load(content, name, time_unit=unit))] == pytest.approx(times, abs=0.05)


@pytest.mark.parametrize(("header", "later"), [("timestamp (s)", 10), ("Timestamp_ms", 10_000)])
def test_a_column_can_name_its_unit(load, header, later):
    assert shapes(load(f"prompt,{header},max tokens\na,0,5\nb,{later},5", "w.csv")) == [(0, 1, 5), (10, 1, 5)]


def test_a_sessions_next_turn_comes_its_delay_after_the_last_has_ended(load):
    for keys in {}, {"concurrency": 1, "passes": 2}:
        records = launch(load(SESSION, **keys)).records
        assert [
            after.arrival_ns - before.end_ns
            for before, after in zip(records[::2], records[1::2], strict=True)
        ] == [4 * 10**9] * (len(records) // 2)
        assert len(records) == 2 * keys.get("passes", 1) and records[1].prefix_hit == 96


def test_bailians_hash_ids_stand_for_sixteen_tokens(load):
    assert launch(load(BAILIAN)).records[2].prefix_hit == 48
    plain = [{key: row[key] for key in ("input_length", "output_length", "hash_ids")} for row in BAILIAN]
    with pytest.raises(InputError, match=r"workload\.hash_block_tokens"):
        load(plain)
    assert launch(load(plain, hash_block_tokens=16, concurrency=1)).records[2].prefix_hit == 48


@pytest.mark.parametrize(
    ("content", "prompts"),
    [
        ("prompt,max_tokens\nA,12\nB,8", ["A", "B"]),
        ('[\n"A",\n"B"\n]', ["A", "B"]),
        ("Question\tWhy?\nA\nB", ["Question\tWhy?", "A", "B"]),
        ('["A"] is a list\nB', ['["A"] is a list', "B"]),
    ],
)
def test_structure_in_a_text_file_is_told_from_prompts(load, content, prompts):
    assert [bytes(item.prompt).decode() for item in load(content, "w.txt").items] == prompts


def test_a_row_of_totals_is_no_prompt(load):
    with pytest.raises(InputError, match="line 4: this is a row of totals"):
        load("prompt,max_tokens\nA,12\nB,8\nTotal,20", "w.csv")
    assert len(load("prompt\nA\nTotal", "w.csv").items) == 2


def test_tool_calls_and_results_are_part_of_the_prompt(load):
    call = {"id": "1", "type": "function", "function": {"name": "tide", "arguments": '{"Port_Name": "Cork"}'}}
    chat = [
        says("user", "Tide?"),
        says("assistant", None, tool_calls=[call]),
        says("tool", "2.1 m", tool_call_id="1"),
    ]
    for messages in chat, [*chat, says("assistant", "High."), says("user", "And at six?")]:
        [item] = load([{"messages": messages}]).items
        assert "Port_Name" in bytes(item.prompt).decode() and "tool: 2.1 m" in bytes(item.prompt).decode()


def test_rows_that_are_no_request_are_counted(load):
    assert "left out 2 chats with no message from the user" in load(SHAREGPT).notices[1]


def trace(times):
    return "arrived_at,num_prefill_tokens,num_decode_tokens,Queue time\n" + "".join(
        f"{t},5,1,0\n" for t in times
    )


def test_what_was_understood_is_always_said(load):
    busy = [*range(0, 2000, 2), *range(901, 1200, 2)]
    assert load(trace(busy), "w.csv", limit=3).notices == (
        "w.csv: Vidur trace in CSV, 1,150 rows; arrived_at read in s (see workload.time_unit), "
        "spanning 1,998 s; mean 0.575 a second, peak 1 in the 300 s from 900 s; 3 are used",
        "w.csv: did not use Queue time",
    )


@pytest.mark.parametrize("step", [1, -1], ids=["in order", "reversed"])
def test_a_window_counts_from_the_earliest_row(load, step):
    loaded = load(trace(range(100, 3100)[::step]), "w.csv", start_s=1500, duration_s=3)
    assert [at for at, *_ in shapes(loaded)] == [0, 1, 2]
    assert loaded.items[0].origin == f"w.csv line {1502 if step == 1 else 1501}"


@pytest.mark.parametrize("step", [1, -1], ids=["in order", "reversed"])
def test_the_busiest_window_is_found(load, step):
    times = sorted([*range(0, 2001, 2), *range(901, 1000, 2)])[::step]
    loaded = load(trace(times), "w.csv", start_s="busiest", duration_s=100)
    assert len(loaded.items) == 100 and loaded.notices[0].endswith("100 are used, from 900 s")


def test_a_window_needs_times_and_rows(load):
    with pytest.raises(InputError, match=r"its 9\.0 s lie outside workload\.start_s"):
        load(trace(range(10)), "w.csv", start_s=10)
    with pytest.raises(InputError, match="has no timestamp column"):
        load("Hi", "w.txt", duration_s=1)


def test_a_decimal_mark_can_be_settled_far_down_the_file(load):
    rows = "arrived_at;num_prefill_tokens;num_decode_tokens\n" + "1,000;5;1\n" * 3000 + "2,5;5;1"
    assert shapes(load(rows, "w.csv"))[-1][0] == 1.5


@pytest.mark.parametrize("name", ["w.csv", "w.jsonl"])
def test_memory_does_not_grow_with_the_rows_that_are_passed_over(tmp_path, name):
    def peak_bytes(count):
        text = trace(range(count))
        file = write(tmp_path, name, text if name == "w.csv" else lines(csv.DictReader(io.StringIO(text))))
        tracemalloc.start()
        experiment({"file": file, "limit": 3})
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak

    peak_bytes(1)
    assert peak_bytes(10_000) < peak_bytes(2000) + 500_000 < 8_000_000


def test_a_pipe_can_be_read_twice(tmp_path):
    os.mkfifo(pipe := tmp_path / "w.csv")
    writer = threading.Thread(target=pipe.write_text, args=[trace(range(2000, 0, -1))])
    writer.start()
    assert len(experiment({"file": str(pipe), "duration_s": 2}).items) == 2
    writer.join()


def test_a_session_column_in_a_trace_of_whole_prompts_changes_no_length(load):
    rows = "Timestamp,Session ID,Request tokens,Response tokens\n0,a,100,10\n5,a,130,10"
    assert shapes(load(rows, "w.csv")) == [(0, 100, 10), (5, 130, 10)]


@pytest.mark.parametrize("extra", ["session_id", "text", "delay", "output_length"])
def test_times_beside_a_prompt_column_are_seconds_whatever_else_the_row_has(load, extra):
    rows = [{"prompt": "Hi", "timestamp": at, extra: 7} for at in (0, 2)]
    assert [at for at, *_ in shapes(load(rows))] == [0, 2]


def test_a_prompt_inside_aiperfs_payload_is_timed_in_milliseconds(load):
    rows = [{"payload": {"prompt": "Hi"}, "timestamp": at} for at in (0, 2000)]
    assert [at for at, *_ in shapes(load(rows))] == [0, 2]


def test_a_row_with_its_own_prompt_is_not_unwrapped(load):
    assert shapes(load([{"prompt": "Hi", "max_tokens": 3, "body": {"prompt": "Other"}}])) == [(0, 2, 3)]


def test_a_plural_is_no_unit(load):
    loaded = load([{"prompt": "Hi", "timestamps": [1, 2]}])
    assert shapes(loaded) == [(0, 2, 64)] and "did not use timestamps" in loaded.notices[1]


def test_a_last_prompt_is_no_row_of_totals_for_a_word_in_another_column(load):
    assert len(load("prompt,max_tokens,level\nA,12,hard\nB,8,average", "w.csv").items) == 2


def test_turns_take_their_rows_time_and_output_length(load):
    turns = [{"text": "Hi"}, {"text": "Bye", "delay": 250, "output_length": 5}]
    loaded = load([{"timestamp": at, "output_length": 3, "turns": turns} for at in (0, 2000)])
    assert shapes(loaded) == [(0, 2, 3), (0, 8, 5), (2, 2, 3), (2, 8, 5)]
    assert [item.delay_ns for item in loaded.items] == [0, 250_000_000] * 2
    assert len(loaded.notices) == 1


def test_a_row_with_no_turns_is_not_dropped_in_silence(load):
    with pytest.raises(InputError, match="line 2: no value for any of"):
        load([{"turns": ["Hi"]}, {"turns": []}])


@pytest.mark.parametrize("turn", [{"input_length": 9}, {"text_input": "Hi"}], ids=["trace", "text"])
def test_a_session_is_refused_at_the_turn_that_outgrows_any_context(load, turn):
    with pytest.raises(InputError, match="line 3: with its session's earlier turns"):
        load([{"session_id": "a", "output_length": 1 << 20, **turn}] * 5)


@pytest.mark.parametrize("broken", ['{"prompt": "Hi', '{"prompt": "Hi",', "Hi"])
def test_a_broken_line_is_refused_before_the_rest_of_the_file_is_read(load, broken):
    row = lines([{"prompt": "Hi"}])
    with pytest.raises(InputError, match="line 2: not valid JSON"):
        load(f"{row}{broken}\n{row * 100}\0")


@pytest.mark.parametrize(("path", "words"), [("/dev/zero", "a NUL byte"), ("/" + "x" * 300, "too long")])
def test_a_path_that_is_no_file_is_refused(path, words):
    with pytest.raises(InputError, match=words):
        experiment({"file": path})
