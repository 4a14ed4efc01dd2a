import csv

import psutil
import pytest

from cluster import api
from cluster.report.terminal import print_table
from tests.support.command import kvrig, read_lines, read_summary
from tests.support.inputs import write

GRID = """
runtime: sim
model: tiny-dense
workload: {file: trace.csv, rate: 50}
slo: {ttft_ms: 100}
repeats: 2
sweep:
  workers: [{prefill: 1, decode: 1}, {colocated: 2}]
  cost.latency_ms: [0, 100]
"""


@pytest.fixture
def config(tmp_path):
    write(tmp_path, "trace.csv", "num_prefill_tokens,num_decode_tokens\n" + "40,3\n" * 8)
    return write(tmp_path, "grid.yaml", GRID)


def table(folder):
    with (folder / "sweep.csv").open() as file:
        return list(csv.DictReader(file))


def interrupt_after(trials):
    def on_progress(done, total):
        if done == trials:
            raise KeyboardInterrupt

    return on_progress


def test_a_grid_gives_the_same_table_in_parallel_as_in_turn(config, tmp_path):
    done = kvrig("sweep", config, "--jobs", 2, "--out", tmp_path / "parallel")
    assert (done.returncode, done.stderr) == (0, "")
    rows = table(tmp_path / "parallel")
    assert rows == table(api.sweep(config, out=tmp_path / "serial").folder)
    assert [(row["workers"], row["cost.latency_ms"], float(row["slo_attainment"])) for row in rows] == [
        ("prefill: 1, decode: 1", "0", 1),
        ("prefill: 1, decode: 1", "100", 0),
        ("colocated: 2", "0", 1),
        ("colocated: 2", "100", 0),
    ]
    assert all(float(row["ttft_mean_ms_ci95"]) > 0 for row in rows)


def test_a_table_too_wide_for_the_terminal_breaks_no_word(monkeypatch, capsys):
    monkeypatch.setenv("COLUMNS", "30")
    header, row = (
        ["workers", "cost.latency_ms", "TTFT p99, ms"],
        ["{prefill: 1, decode: 1}", "100", "12,345.6"],
    )
    print_table(header, [row])
    assert set(" ".join(header + row).split()) <= set(capsys.readouterr().out.split())


def test_a_swept_target_is_not_reported_as_the_sweeps_slo(config, tmp_path):
    outcome = api.sweep(config, ["repeats=1", "sweep={slo.tpot_ms: [10, 50]}"], out=tmp_path / "out")
    assert (outcome.summary["slo"]["ttft_ms"], "tpot_ms" in outcome.summary["slo"]) == (100, False)


def test_an_interrupted_sweep_resumes_where_it_stopped(config, tmp_path):
    out, counts = tmp_path / "out", []
    assert api.sweep(config, out=out, on_progress=interrupt_after(3)).exit_status == 130
    with (out / "trials.jsonl").open("a") as journal:
        journal.write('{"point": 3, "rep')  # as a kill leaves it
    assert api.sweep(config, out=out, on_progress=lambda done, total: counts.append(done)).ok
    assert counts == [4, 5, 6, 7, 8]
    assert len(read_lines(out / "trials.jsonl")) == 1 + 8
    assert table(out) == table(api.sweep(config, out=tmp_path / "whole").folder)
    with pytest.raises(api.InputError, match="already holds this whole sweep"):
        api.sweep(config, out=out)


def test_only_the_same_sweep_resumes_and_only_once_at_a_time(config, tmp_path):
    out = tmp_path / "out"

    def start_a_second(done, total):
        with pytest.raises(api.InputError, match="another sweep is writing"):
            api.sweep(config, out=out)
        raise KeyboardInterrupt

    api.sweep(config, out=out, on_progress=start_a_second)
    with pytest.raises(api.InputError, match="another config or input"):
        api.sweep(config, ["seed=9"], out=out)
    write(tmp_path, "trace.csv", "num_prefill_tokens,num_decode_tokens\n41,3")
    with pytest.raises(api.InputError, match="another config or input"):
        api.sweep(config, out=out)


def test_an_interrupted_parallel_sweep_leaves_no_process(config, tmp_path):
    outcome = api.sweep(config, ["repeats=500"], out=tmp_path / "out", jobs=2, on_progress=interrupt_after(1))
    assert outcome.summary["trials"] == {"done": 1, "planned": 2000}
    running = [child for child in psutil.Process().children() if child.status() != psutil.STATUS_ZOMBIE]
    assert [child for child in running if "spawn_main" in " ".join(child.cmdline())] == []


def test_a_violation_at_one_point_fails_the_sweep_and_can_be_replayed(config, tmp_path):
    outcome = api.sweep(
        config, ["repeats=1", "sweep={faults: [[], [{kind: corrupt}]]}"], out=tmp_path / "out"
    )
    assert (outcome.exit_status, len(table(outcome.folder))) == (1, 1)
    assert "repro-1-0.yaml replays it" in read_summary(outcome.folder)["violations"][0]["message"]
    assert api.run(outcome.folder / "repro-1-0.yaml", out=tmp_path / "again").exit_status == 1


def test_the_highest_rate_meets_the_slo_and_a_little_more_does_not(config, tmp_path):
    settings = ["repeats=1", "sweep=null", "slo={ttft_ms: 40, attainment: 1}", "engine.max_seqs=1"]
    [row] = table(api.sweep(config, settings, out=tmp_path / "out").folder)
    rate = float(row["max_rate"])
    assert float(row["max_rate_per_gpu"]) == rate / 2

    def attainment(rate):
        outcome = api.run(config, [*settings, f"workload.rate={rate}"], out=tmp_path / str(rate))
        return outcome.summary["slo"]["attainment"]

    assert attainment(rate) == 1 > attainment(rate * 1.04)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["sweep={engine.blocks: [64, 1]}"], r"sweep point \{engine.blocks: 1\}: request 0"),
        (["sweep={engine.blokcs: [64]}"], "did you mean `blocks`"),
        (["sweep={repeats: [1]}"], "cannot be swept"),
        (["sweep=null", "repeats=1"], "nothing to sweep"),
        (["slo.attainment=0.9", "workload.concurrency=2"], "searches over arrival rates"),
        ([f"sweep.seed={list(range(100))}", "repeats=1000"], "more than the limit"),
    ],
)
def test_every_point_is_checked_before_any_runs(config, tmp_path, settings, message):
    with pytest.raises(api.InputError, match=message):
        api.sweep(config, settings, out=tmp_path / "out")
    assert not (tmp_path / "out").exists()
