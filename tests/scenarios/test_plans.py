"""A plan's windows, its warm-up and its range, and what its report opens with."""

import json
import re

import pytest

from cluster import api
from cluster.protocol.errors import InputError
from tests.support.command import read_lines
from tests.support.inputs import experiment, write
from tests.support.planning import requests, summary, trace_file

# A prompt of 1,000 tokens takes one worker a second, and an output token takes 1 ms.
PLAIN = {
    "runtime": "sim", "checks": False, "model": "tiny-dense", "workers": {"colocated": 1},
    "cost": {"prefill_ms": [0, 1, 0], "decode_ms": [1, 0, 0]},
    "engine": {"block_size": 256, "max_batched_tokens": 1000},
}  # fmt: skip


def burst(start_s, count, prompt, output=1, gap_s=1):
    return [(start_s + n * gap_s, prompt, output) for n in range(count)]


def outcome_of(command, folder, **config):
    return command(write(folder, "config.yaml", json.dumps(PLAIN | config)), out=folder / "out")


def opening(outcome):
    page = (outcome.folder / "report.html").read_text()
    tone, title = re.search(r'<h1 class="(\w+)">(.*?)</h1>', page).groups()
    return tone, title, *re.findall(r'<p class="answer">(.*?)</p>', page)


@pytest.mark.parametrize("step", [1, -1], ids=["in order", "reversed"])
def test_the_heavy_windows_are_by_tokens_outputs_and_requests(tmp_path, step):
    rows = (
        burst(0, 9, 10) + burst(100, 2, 900) + burst(200, 1, 10, 500) + burst(300, 1, 800) + burst(399, 1, 1)
    )
    run = experiment({"file": trace_file(tmp_path, rows[::step]), "start_s": "busiest", "duration_s": 20})
    assert [len(item.prompt) for item in run.items] == [900, 900]
    found = [(window.why, round(window.start_s, -2), window.duration_s) for window in run.heavy_windows]
    assert found[:4] == [
        ("the most tokens", 100, 20),
        ("the most output tokens", 200, 20),
        ("the most requests", 0, 20),
        ("the next most tokens", 300, 20),
    ]
    assert found[4][2] == 300


def test_a_prompt_files_busiest_window_is_by_its_text(tmp_path):
    rows = [{"timestamp_s": time, "prompt": text} for time, text in ((0, "a"), (1, "b"), (50, "long " * 40))]
    file = write(tmp_path, "log.jsonl", "\n".join(map(json.dumps, rows)))
    (item,) = experiment({"file": file, "start_s": "busiest", "duration_s": 10}).items
    assert item.origin.endswith("line 3")


def test_a_warm_up_fills_the_caches_and_is_not_measured(tmp_path):
    rows = [
        {"timestamp": seconds * 1000, "input_length": 1024, "output_length": 1, "hash_ids": ids}
        for seconds, ids in ((0, [8, 9]), (80, [1, 2]), (100, [1, 3]), (104, [1, 4]), (108, [1, 5]))
    ]
    file = write(tmp_path, "trace.jsonl", "\n".join(map(json.dumps, rows)))
    workload = {"file": file, "start_s": 100, "warm_up_s": 30, "limit": 2, "rate": 0.5}
    outcome = outcome_of(api.run, tmp_path, workload=workload, slo={"ttft_ms": 600})
    found, lines = outcome.summary, read_lines(outcome.folder / "requests.jsonl")
    assert [(row["warm_up"], row["arrival_ms"]) for row in lines] == [
        (True, 0),
        (False, 10_000),
        (False, 12_000),
    ]
    assert (found["warm_up_requests"], found["tokens"]["prompt"], found["tokens"]["prefix_hit"]) == (
        1,
        2048,
        1024,
    )
    assert found["slo"]["attainment"] == 1 and found["ttft_ms"]["p99"] < 600 < lines[0]["ttft_ms"]
    assert found["workers"][0]["utilisation"] == pytest.approx(2048 / 12_512, rel=0.01)


def test_a_workload_with_no_window_warms_up_on_its_own_start(tmp_path):
    file = trace_file(tmp_path, burst(0, 10, 20))
    assert summary({"file": file, "warm_up_s": 3, "time_scale": 0.1})["warm_up_requests"] == 3
    early = summary({"file": file, "start_s": 2, "warm_up_s": 60})
    assert "2 in the 2 s before the window warm it up (the file starts no earlier)" in early["notices"][0]
    for more, cause in (
        ({"warm_up_s": 10}, "nothing to measure"),
        ({"warm_up_s": 1, "concurrency": 2}, "closed"),
    ):
        with pytest.raises(InputError, match=cause):
            experiment({"file": file, **more})


def plan(folder, rows, **choices):
    workload = {"file": trace_file(folder, rows), "start_s": "busiest", "duration_s": 20}
    slo, search = {"ttft_ms": 1500, "attainment": 0.9}, {"layouts": ["colocated"], **choices}
    return outcome_of(api.sweep, folder, workload=workload, slo=slo, fewest_gpus=search)


def test_an_answer_holds_on_every_heavy_window_and_comes_with_a_range(tmp_path):
    steady, sharp = burst(0, 40, 900, gap_s=0.5), burst(400, 30, 900, gap_s=0.2)
    outcome = plan(tmp_path, steady + sharp, step_error=0.5)
    (answer,) = outcome.summary["fewest_gpus"]
    assert (answer["gpus"], answer["gpus_range"]) == (5, [3, 7])
    assert [(each["start_s"], each["attainment"]) for each in answer["windows"]] == [(0, 1), (400, 1), (0, 1)]
    two = next(point for point in outcome.summary["points"] if point["values"]["workers"] == {"colocated": 2})
    assert two["metrics"]["slo_attainment"]["mean"] == 1 and not two["holds"]
    tone, title, *lines = opening(outcome)
    assert tone == "good" and title.startswith("FEWEST GPUS: 5, or from 3 to 7")
    assert "SLO: TTFT within 1,500 ms, for 90% of the requests" in lines


def test_a_plan_warms_up_by_default_and_makes_up_no_error(tmp_path):
    outcome = plan(tmp_path, burst(0, 2, 10) + burst(100, 3, 900))
    assert outcome.summary["points"][0]["metrics"]["submitted"]["mean"] == 5
    assert outcome.summary["fewest_gpus"][0]["gpus_range"] is None
    assert any("error of these costs is not known" in line for line in opening(outcome))


def test_a_plan_says_if_slower_steps_leave_no_answer(tmp_path):
    outcome = plan(tmp_path, burst(0, 3, 1000, gap_s=5), step_error=0.6)
    assert outcome.summary["fewest_gpus"][0]["gpus_range"] == [1, None]
    assert "nothing that was tried is enough for steps that are 60% slower" in opening(outcome)[1]


@pytest.mark.parametrize(
    ("command", "settings", "tone", "title"),
    [
        (api.run, {"slo": {"ttft_ms": 1500}}, "warning", "SLO MISSED: 50.0% of"),
        (api.run, {"slo": {"ttft_ms": 1500}, "checks": True}, "warning", "SLO MISSED"),
        (api.run, {"slo": {"ttft_ms": 1500, "attainment": 0.5}}, "good", "SLO MET: 50.0% of"),
        (api.run, {}, "good", "FINISHED"),
        (api.sweep, {"sweep": {"slo.ttft_ms": [1, 1500]}}, "warning", "SLO MISSED at every point"),
        (api.sweep, {"sweep": {"slo.ttft_ms": [1, 5000]}}, "good", "SLO MET at 1 of 2"),
        (api.sweep, {"slo": {"ttft_ms": 1500, "attainment": 1}}, "good", "HIGHEST RATE"),
        (api.sweep, {"slo": {"ttft_ms": 1, "attainment": 1}}, "warning", "SLO MISSED at every rate"),
    ],
)
def test_a_report_is_not_green_when_the_slo_is_missed(tmp_path, command, settings, tone, title):
    outcome = outcome_of(command, tmp_path, workload=requests(2, 1000, 1), **settings)
    found = opening(outcome)
    assert outcome.exit_status == 0 and found[0] == tone and found[1].startswith(title)
