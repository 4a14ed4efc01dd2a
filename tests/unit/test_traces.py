import json

import pytest

from cluster.protocol.errors import InputError
from tests.support.inputs import experiment, write

AZURE = "TIMESTAMP,ContextTokens,GeneratedTokens\n"
VIDUR = "arrived_at,num_prefill_tokens,num_decode_tokens\n"
BURSTGPT = "Timestamp,Model,Request tokens,Response tokens,Total tokens,Log Type\n"


@pytest.fixture
def load(tmp_path):
    return lambda text, **keys: experiment({"file": write(tmp_path, "trace.csv", text), **keys})


def shapes(experiment):
    return [(item.at_ns / 1e9, len(item.prompt), item.max_tokens) for item in experiment.items]


def mooncake(*requests):
    keys = ("timestamp", "input_length", "output_length", "hash_ids")
    return "".join(json.dumps(dict(zip(keys, request, strict=True))) + "\n" for request in requests)


@pytest.mark.parametrize(
    "text",
    [
        AZURE + "2023-11-30 23:59:59.0000000,1200,4\r\n2023-12-01 00:00:00.5000000,30,7",
        AZURE + "2023-12-01T01:00:00.5+01:00,30,7\n2023-11-30T23:59:59Z,1200,4",
        AZURE + "30/11/2023 23:59:59,1200,4\n01/12/2023 00:00:00.5,30,7",
        AZURE + "11/30/2023 11:59:59 PM,1200,4\n12/1/2023 12:00:00.5 AM,30,7",
        AZURE + "01/02/2023 10:00:00,1200,4\n01/02/2023 10:00:01.5,30,7",
        AZURE + "30 Nov 2023 23:59:59,1200,4\n1 Dec 2023 00:00:00.5,30,7",
        AZURE + "30 Nov 2023 23:59:59 GMT,1200,4\n1 Dec 2023 02:00:00.5 +0200,30,7",
        AZURE + "1700000000000,1200,4\n1700000001500,30,7",
        VIDUR + '0.0,"1,200",4.0\n' + VIDUR + "1.5,30,7",
        "Tuesday's load\n\n Arrived At ;NUM_PREFILL_TOKENS;num_decode_tokens\n0;1.200;4\n;;\n1,5;30;7",
        "request_id\tarrival_timestamp\tprompt_size\ttoken_size\n0\t1\t1 200\t4\n1\t2.5\t30\t7",
        VIDUR + "0,1.200e3,4\n1.5,30,7",
        BURSTGPT + "5,ChatGPT,1200,4,1204,API log\n6.5,GPT-4,30,7,37,API log",
        mooncake((0, 1200, 4, [0, 1, 2]), (1500, 30, 7, [3])),
    ],
)
def test_every_format_and_spelling_gives_the_same_requests(load, text):
    assert shapes(load(text)) == [(0, 1200, 4), (1.5, 30, 7)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (AZURE + "01/02/2023 10:00,1,1\n02/02/2023 10:00,1,1", "line 3: .*is the day or the month first"),
        (AZURE + "2023-01-02 10:00Z,1,1\n2023-01-02 11:00,1,1", "line 3: .*time zone"),
        (AZURE + "2023-01-02 10:00 CST,1,1", "must be a date and time"),
        (AZURE + "15:46.7,1,1", "line 2: TIMESTAMP must be a date and time"),
        (AZURE + "45246.76,1,1", "in no known unit"),
        (VIDUR + '"1,850",1,1', "decimals or thousands"),
        (VIDUR + "5,1,1\n1.850,1,1", "line 3: .*decimals or thousands"),
        (VIDUR + "0,4.000,1", "decimals or thousands"),
        (VIDUR + '0.5,1,1\n"1,5",1,1', "line 3: .*decimal mark"),
        (VIDUR + "NaN,1,1", "arrived_at must be a number"),
        (VIDUR + "1e999,1,1", "too large"),
        (VIDUR + "0,,1", "line 2: no value for num_prefill_tokens"),
        (VIDUR + "0,1.5,1", "whole number"),
        (VIDUR + "0,0,1", "at least 1"),
        ("id," + VIDUR + "1,0,5,5\nTotal,0,5,5", "line 3: this is a row of totals"),
        (mooncake((0, 513, 1, [0])), "need a list of 2 hash_ids"),
    ],
)
def test_what_is_ambiguous_or_wrong_is_refused(load, text, message):
    with pytest.raises(InputError, match=message):
        load(text)


def test_failed_requests_in_burstgpt_are_left_out_with_a_notice(load):
    loaded = load(BURSTGPT + "1,GPT-4,9,0,9,API log\n5,GPT-4,3,2,5,API log")
    assert shapes(loaded) == [(0, 3, 2)]
    assert "left out 1 failed requests" in loaded.notices[1]


def test_the_limit_takes_the_earliest_rows(load):
    assert shapes(load(VIDUR + "9,3,3\n1,1,1\n2,2,2", limit=2)) == [(0, 1, 1), (1, 2, 2)]


def test_time_and_lengths_scale(load):
    trace = VIDUR + "0,100,1\n1,10,10\n8,1,1"
    assert shapes(load(trace, time_scale=0.5, length_scale=0.2)) == [(0, 20, 1), (0.5, 2, 2), (4, 1, 1)]
    assert [at for at, _, _ in shapes(load(trace, rate=1))] == [0, 0.25, 2]


@pytest.mark.parametrize("scale", [1, 0.125])
def test_equal_hash_ids_are_equal_tokens_and_others_differ_at_once(load, scale):
    trace = mooncake((0, 1024, 1, [7, 1]), (0, 1024, 1, [7, 2**70]), (0, 600, 1, [7, 1]))
    first, second, partial = (tuple(item.prompt) for item in load(trace, length_scale=scale).items)
    block = round(512 * scale)
    assert first[:block] == second[:block]
    assert first[block : block + 4] != second[block : block + 4]
    assert partial == first[: round(600 * scale)]


def test_a_trace_has_no_context_limit_in_the_simulator_alone(tmp_path):
    workload = {"file": write(tmp_path, "trace.csv", VIDUR + "0,1500000,1")}
    [item] = experiment(workload, engine__blocks=100_000).items
    assert len(tuple(item.prompt)) == 1_500_000
    with pytest.raises(InputError, match=r"trace\.csv line 2.*model's context"):
        experiment(workload, engine__blocks=100_000, runtime="ray")


def test_the_largest_request_that_cannot_fit_the_pool_is_named(load):
    with pytest.raises(InputError, match=r"request 2 \(trace.csv line 4\): .*engine.blocks.*largest of 2"):
        load(VIDUR + "0,5,1\n1,40000,1\n2,50000,1")
