import itertools
import os
import re
import signal
import subprocess

import pytest

from cluster import api
from cluster.plugin import Router
from tests.support.checkpoints import write_checkpoint
from tests.support.command import KVRIG, kvrig, read_lines, read_summary
from tests.support.inputs import write
from tests.support.live import wait_for

SMALL = "runtime: sim\nworkload: {synthetic: {requests: 6, prompt_tokens: 40, output_tokens: 4}, passes: 2}"
LONGER = ["workload.synthetic.requests=300", "workload.concurrency=1"]
IMPORT_LOG = os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}


@pytest.fixture
def config(tmp_path):
    return write(tmp_path, "small.yaml", SMALL)


def imported(done):
    return set(re.findall(r"\| +(\w+)$", done.stderr, re.MULTILINE))


def test_help_loads_nothing_heavy():
    done = kvrig("--help", env=IMPORT_LOG)
    assert (done.returncode, imported(done) & {"typer", "torch", "ray", "numpy"}) == (0, {"typer"})


def test_a_simulated_run_writes_its_folder_without_torch_or_ray(config, tmp_path):
    done = kvrig("run", config, cwd=tmp_path, env=IMPORT_LOG)
    assert (done.returncode, imported(done) & {"typer", "torch", "ray"}) == (0, {"typer"})
    assert done.stdout.startswith("PASSED")
    [folder] = (tmp_path / "runs").iterdir()
    assert {file.name for file in folder.iterdir()} == {
        "config.yaml", "summary.json", "requests.jsonl", "report.html", "trace.json",
    }  # fmt: skip
    assert read_summary(folder)["requests"] == {"submitted": 12, "finished": 12, "aborted": 0, "failed": 0}
    assert [row["index"] for row in read_lines(folder / "requests.jsonl")] == [*range(6), *range(6)]


def test_the_resolved_config_repeats_the_run(config, tmp_path):
    first = api.run(config, ["seed=5", "workers.colocated=2"], out=tmp_path / "first")
    again = api.run(first.folder / "config.yaml", out=tmp_path / "again")
    other = api.run(config, out=tmp_path / "other")
    assert first.summary["digest"] == again.summary["digest"] != other.summary["digest"]


def test_a_closed_pipe_is_not_taken_for_a_violation(config, tmp_path):
    with subprocess.Popen([*KVRIG, "run", config], cwd=tmp_path, stdout=subprocess.PIPE) as process:
        process.stdout.close()
    assert process.returncode == 0


def test_a_violation_exits_with_1(config, tmp_path):
    done = kvrig("run", config, "--set", "faults=[{kind: corrupt}]", "--out", tmp_path / "out")
    assert (done.returncode, done.stdout.split(":")[0]) == (1, "FAILED")
    assert read_summary(tmp_path / "out")["violations"][0]["check"] == "content"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--set", "engine.blocks=2"], r"request 0 \(synthetic 0\).*raise engine.blocks"),
        (["--set", "bugs=[no-such-bug]"], "no-such-bug"),
        (["--address", "auto"], "runtime: sim"),
        (["--no-such-flag"], "No such option"),
    ],
)
def test_bad_input_exits_with_2_and_leaves_no_folder(config, tmp_path, arguments, message):
    done = kvrig("run", config, *arguments, cwd=tmp_path)
    assert (done.returncode, "Traceback" in done.stderr, (tmp_path / "runs").exists()) == (2, False, False)
    assert re.search(message, done.stderr)


def test_ctrl_c_keeps_the_results_so_far(config, tmp_path):
    def interrupt(ended, total):
        if ended:
            raise KeyboardInterrupt

    outcome = api.run(config, LONGER, out=tmp_path / "out", on_progress=interrupt)
    assert (outcome.exit_status, read_summary(outcome.folder)["complete"]) == (130, False)
    assert 0 < outcome.summary["requests"]["finished"] < 600


def test_a_crash_in_mid_run_keeps_the_results_so_far(config, tmp_path, monkeypatch):
    def choose(router, prompt, up):
        if next(calls) == 9:
            raise KeyError("mine")
        return up[0]

    calls = itertools.count()
    monkeypatch.setattr(Router, "choose", choose)
    with pytest.raises(api.RunError, match=r"KeyError: 'mine' .* in choose"):
        api.run(config, LONGER, out=tmp_path / "out")
    summary = read_summary(tmp_path / "out")
    assert (summary["complete"], summary["requests"]["finished"]) == (False, 4)


def test_a_lost_terminal_stops_a_run_as_ctrl_c_does(config, tmp_path):
    command = [*KVRIG, "run", config, "--set", "workload.passes=100000", "--out", tmp_path / "out"]
    with subprocess.Popen(command, preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL)) as run:
        wait_for((tmp_path / "out/summary.json").exists, "the run to start")
        run.send_signal(signal.SIGHUP)
    assert run.returncode == 130


def test_a_run_says_that_it_left_a_sweep_alone(config, tmp_path):
    assert "kvrig sweep" in api.run(config, ["repeats=2"], out=tmp_path / "out").summary["notices"][0]


def test_cut_weights_are_bad_input_before_ray_starts(tmp_path):
    write_checkpoint(tmp_path / "model")
    (tmp_path / "model/model.safetensors").write_bytes(b"cut")
    with pytest.raises(api.InputError, match="cannot be read as safetensors"):
        api.run("demo", [f"model={tmp_path / 'model'}", "engine.blocks=2048"], out=tmp_path / "out")


@pytest.mark.parametrize("setting", ["checks=false", "groups=[{kind: window, window: 1}]"])
def test_a_corruption_that_nothing_could_see_is_refused(config, setting):
    with pytest.raises(api.InputError, match="`corrupt`"):
        api.run(config, ["faults=[{kind: corrupt}]", setting])
