import json

import numpy as np
import pytest

from cluster import api
from cluster.config.file import load_config
from cluster.protocol.errors import InputError
from cluster.protocol.results import FiredFault, Span, Violation
from cluster.report.folder import new_run_folder, write_run
from cluster.report.perfetto import perfetto_trace
from cluster.report.summary import exit_status, summarize
from cluster.report.terminal import print_details, print_verdict
from tests.support.inputs import experiment, record, result


def test_a_folder_is_never_given_out_twice(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert len({new_run_folder(None, "a/demo.yaml") for _ in range(3)}) == 3
    out = new_run_folder(tmp_path / "new/out", "demo")
    assert json.loads((out / "summary.json").read_text())["complete"] is False
    for taken in (out, tmp_path):
        with pytest.raises(InputError, match="never overwrites"):
            new_run_folder(taken, "demo")
    with pytest.raises(InputError, match="cannot make the run folder"):
        new_run_folder(out / "summary.json", "demo")


def test_a_stopped_run_keeps_its_rows_in_workload_order(tmp_path):
    prepared = experiment()
    found = result([record(1, 0, [5], status=None), record(0, 0, [7, 9])], stopped="interrupted")
    summary = write_run(tmp_path, prepared, found, wall_s=1)
    assert (summary["ok"], summary["complete"], exit_status(summary)) == (False, False, 130)
    assert summary["requests"] == {"submitted": 2, "finished": 1, "aborted": 0, "failed": 0}
    rows = [json.loads(line) for line in (tmp_path / "requests.jsonl").read_text().splitlines()]
    assert [(row["status"], row["text"], row["ttft_ms"]) for row in rows] == [
        ("finished", "AA", 7),
        ("unfinished", "A", 5),
    ]
    assert load_config(tmp_path / "config.yaml") == prepared.config


def test_routed_experts_are_saved_by_request(tmp_path):
    prepared = experiment(model="tiny-moe", capture_experts=True)
    layers, top_k = prepared.layout.expert_shape
    rows = np.arange(3 * layers * top_k, dtype=np.int16).reshape(3, layers, top_k)
    write_run(tmp_path, prepared, result([record(4, 0, [1], experts=bytearray(rows.tobytes()))]), wall_s=1)
    assert np.array_equal(np.load(tmp_path / "experts.npz")["4"], rows)


def test_each_fault_that_never_fired_is_a_warning_even_if_its_kind_did(capsys):
    prepared = experiment(faults=[{"kind": "abort", "when": "queued"}, {"kind": "abort", "when": "loading"}])
    print_details(
        summarize(prepared, result(faults=[FiredFault(0, "abort", "queued", 0, "prefill-0", 0)]), 1)
    )
    warnings = [line for line in capsys.readouterr().out.splitlines() if "warning" in line]
    assert warnings == ["warning: faults.1, abort at loading, never fired"]


def test_a_violation_prints_after_the_verdict_with_its_history_and_as_plain_text(capsys):
    violation = Violation("content", "[red]a[/x] \x1b[2J", request=0, block=7, history=("load 1", "zero 2"))
    summary = summarize(experiment(), result(violations=[violation], stopped="violation"), 1)
    print_verdict(summary)
    assert capsys.readouterr().out.splitlines() == [
        "FAILED: 1 violation (content)",
        "",
        f"[wrong-kv] {summary['violations'][0]['title']}",
        "content (request 0, block 7)",
        r"[red]a[/x] \x1b[2J",
        "    load 1",
        "    zero 2",
    ]


@pytest.mark.parametrize(
    ("copy", "ends"),
    [
        (Span("d", "transfer", "load", 3000, 4000, (1,), 2, 0, peer="p"), [("p", 1), ("d", 3)]),
        (Span("p", "transfer", "push", 3000, 4000, (1,), 2, 0, peer="d"), [("p", 3), ("d", 5)]),
    ],
)
def test_an_arrow_follows_the_kv_from_prefill_to_decode(copy, ends):
    steps = [
        Span(name, "compute", "forward", at, at + 900, (1,), 8, 0)
        for name, at in [("p", 0), ("p", 1000), ("d", 5000)]
    ]
    events = perfetto_trace(result(spans=[*steps, copy]), ["p", "d"])["traceEvents"]
    names = {event["pid"]: event["args"]["name"] for event in events if event["name"] == "process_name"}
    assert [(names[event["pid"]], event["ts"]) for event in events if event["ph"] in "sf"] == ends


def test_the_report_is_rebuilt_from_the_folder_alone(tmp_path):
    write_run(tmp_path, experiment(), result([record(0, 0, [7, 9])]), wall_s=1)
    page = (tmp_path / "report.html").read_bytes()
    (tmp_path / "report.html").unlink()
    assert api.report(tmp_path).read_bytes() == page


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "not a run folder"),
        ("{", "summary.json"),
        ('{"format": 2}', "has format 2"),
        ('{"format": 1}', "not as kvrig wrote"),
    ],
)
def test_a_folder_that_is_not_a_runs_is_refused(tmp_path, text, message):
    if text:
        (tmp_path / "summary.json").write_text(text)
    with pytest.raises(InputError, match=message):
        api.report(tmp_path)


def test_a_corruption_that_ended_in_no_violation_is_a_warning():
    prepared, fired = (
        experiment(faults=[{"kind": "corrupt"}]),
        [FiredFault(0, "corrupt", "loading", 0, "w", 0)],
    )
    (warning,) = summarize(prepared, result(faults=fired), 1)["warnings"]
    assert "`corrupt` fired, and no check saw it" in warning
    caught = result(faults=fired, violations=[Violation("content", "damaged KV")])
    assert summarize(prepared, caught, 1)["warnings"] == []


def test_a_run_folder_given_as_a_config_points_to_its_config(tmp_path):
    write_run(tmp_path, experiment(), result(), wall_s=1)
    with pytest.raises(InputError, match=r"is a folder; did you mean .*config\.yaml"):
        load_config(tmp_path)
