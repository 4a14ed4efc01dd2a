"""Code under test can neither end nor hang kvrig, and leaves nothing behind for the next scenario."""

import ctypes
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import closing, suppress
from pathlib import Path

import psutil
import pytest

from cluster import api
from cluster.config.file import load_config
from cluster.plugin import Dispatcher, Node, Policy, Router
from cluster.protocol.commands import SetTimer
from cluster.runtime import fatal
from cluster.runtime.isolation.child import Child, watch
from cluster.runtime.isolation.leftovers import Leftovers
from cluster.search import runner
from cluster.search.plan import Planner
from tests.support.command import KVRIG, read_summary
from tests.support.live import wait_for

SMALL = [
    "runtime=sim",
    "faults=[]",
    "workload={synthetic: {requests: 3, prompt_tokens: 20, output_tokens: 2}}",
]


def named(part):
    return f"parts=['{__name__}:{part.__name__}']"


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(fatal, "STUCK_S", 0.3)


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("STORE", str(tmp_path / "store"))
    (tmp_path / "store").mkdir()
    return tmp_path / "store"


class ExitsWithZero(Policy):
    def chunk_tokens(self, seq, most):
        sys.exit(0)


class HardExit(Policy):
    def chunk_tokens(self, seq, most):
        os._exit(0)


class Segfaults(Policy):
    def chunk_tokens(self, seq, most):
        ctypes.string_at(0)


class RouterExits(Router):
    def choose(self, prompt, up):
        sys.exit(0)


class RouterRaises(Router):
    def choose(self, prompt, up):
        raise KeyError("mine")


class CannotBeBuilt(Node):
    def __init__(self, *arguments):
        raise KeyError("mine")


class Spins(Dispatcher):
    def begin(self, *arguments):
        while True:
            pass


class Blocks(Policy):
    def chunk_tokens(self, seq, most):
        threading.Event().wait()


class WakesItself(Node):
    def handle(self, now_ns, *events):
        return [SetTimer(0, "again")]


@pytest.mark.parametrize(
    ("part", "check", "words"),
    [
        (ExitsWithZero, "crash", "SystemExit at test_isolation.py"),
        (HardExit, "crash", "status 0: os._exit at test_isolation.py"),
        (Segfaults, "crash", "SIGSEGV at test_isolation.py"),
        (RouterExits, "crash", "SystemExit at test_isolation.py"),
        (RouterRaises, "crash", "KeyError at test_isolation.py"),
        (CannotBeBuilt, "crash", "KeyError at test_isolation.py"),
        (Spins, "progress", "in begin"),
        (Blocks, "progress", "in chunk_tokens"),
        (WakesItself, "progress", "timer of no length"),
    ],
)
def test_a_run_fails_if_its_code_does_not_come_back(tmp_path, request, part, check, words):
    if part in (Spins, Blocks):
        request.getfixturevalue("impatient")
    (violation,) = api.run("demo", [*SMALL, named(part)], out=tmp_path).summary["violations"]
    assert violation["check"] == check and words in violation["message"]


def test_a_hunt_shrinks_a_hard_exit_and_replays_it(tmp_path):
    found = api.hunt("demo", [*SMALL, named(HardExit), "search.vary=[]"], out=tmp_path)
    (finding,) = found.summary["findings"]
    assert (found.exit_status, finding["id"]) == (1, "crash/_exit-in-test_isolation.chunk_tokens")
    assert finding["replayed"] and len(load_config(tmp_path / "repro.yaml").workload.requests) == 1


@pytest.mark.parametrize(("part", "jobs"), [(Spins, 1), (Blocks, 2)])
def test_a_hang_is_a_finding_even_if_the_hunts_time_runs_out_first(
    tmp_path, monkeypatch, impatient, part, jobs
):
    monkeypatch.setattr(runner, "GRACE_S", 0)

    def hangs_on_time(self):  # the time is up only once the hang has begun
        self._deadline = 0 if self.child._silent_s else None
        return has_ended(self)

    has_ended = runner.IsolatedTrial.has_ended
    monkeypatch.setattr(runner.IsolatedTrial, "has_ended", hangs_on_time)
    found = api.hunt("demo", [*SMALL, named(part), "search.vary=[]"], out=tmp_path, seconds=0.01, jobs=jobs)
    assert (found.exit_status, found.summary["findings"][0]["id"]) == (1, "progress/never-returns")


class Dawdles(Node):
    def handle(self, now_ns, *events):
        time.sleep(0.05)
        return super().handle(now_ns, *events)


@pytest.mark.parametrize("parts", [[named(Dawdles)], []], ids=["isolated", "in process"])
def test_a_scenario_that_is_cut_is_counted_and_shown_and_is_no_pass(tmp_path, monkeypatch, parts):
    monkeypatch.setattr(runner, "GRACE_S", 0)
    found = api.hunt("demo", ["search.vary=[]", *parts], out=tmp_path, seconds=0.001)
    assert (found.exit_status, found.summary["scenarios"], found.summary["cut"]) == (3, 0, 1)
    assert "1 more cut" in (tmp_path / "report.html").read_text()


SEEN = []


class KeepsState(Router):
    """It fails if anything of an earlier scenario is left."""

    def choose(self, prompt, up):
        store = Path(os.environ["STORE"])
        made = store / "file", store / "folder", Path(tempfile.gettempdir(), "kvrig-test-state")
        if not SEEN:
            assert not any(map(Path.exists, made))
            SEEN.append(os.dup(0))
            made[0].touch()
            made[1].mkdir()
            made[2].touch()
        assert len(SEEN) == 1 and made[0].exists()
        return up[0]


def test_nothing_reaches_the_next_scenario_with_any_number_of_jobs(store):
    (store / "older").write_text("mine")
    base, descriptors = load_config("everything", [named(KeepsState)]), psutil.Process().num_fds()
    alone, together = (list(runner.trials(Planner(base), 6, jobs, None)) for jobs in (1, 3))
    assert alone == together and [trial.finding for _, trial in alone] == [None] * 6
    assert (SEEN, os.listdir(store)) == ([], ["older"]) and psutil.Process().num_fds() <= descriptors


def test_a_run_moves_the_files_that_it_created_into_its_folder(store, tmp_path):
    outcome = api.run("demo", [*SMALL, named(KeepsState)], out=tmp_path / "out")
    assert outcome.ok and not os.listdir(store) and "now under" in outcome.summary["notices"][-1]
    assert (tmp_path / "out/files" / store.relative_to("/") / "file").exists()


@pytest.mark.parametrize("step", ["__init__", "close"])
def test_ctrl_c_as_a_scenario_starts_or_ends_leaves_nothing(store, monkeypatch, step):
    def interrupted(*arguments):
        work(*arguments)
        signal.raise_signal(signal.SIGINT)

    work = getattr(Child, step)
    monkeypatch.setattr(Child, step, interrupted)
    monkeypatch.setattr(tempfile, "tempdir", str(store))
    with pytest.raises(KeyboardInterrupt):
        list(runner.trials(Planner(load_config("everything", [named(KeepsState)])), 1, 1, None))
    assert not os.listdir(store)


def in_a_child(work, patience_s=60):
    leftovers = Leftovers()
    with closing(Child(lambda watcher: leftovers.track() or work(watcher), patience_s)) as child:
        while not child.done:
            watch([child])
    leftovers.clear()
    return child.result()


def test_what_was_there_before_is_never_deleted(store):
    def work(_):
        (store / "appended").open("a").close()
        (store / "older folder").mkdir(exist_ok=True)
        (store / "link").symlink_to(store / "older folder")
        (store / "new").mkdir()
        (store / "moved").rename(store / "new/moved")
        (store / "new").rename(store / "newer")
        (store / "draft").touch()
        (store / "draft").replace(store / "replaced")

    (store / "older folder").mkdir()
    for name in "appended", "moved", "replaced", "older folder/inner":
        (store / name).touch()
    in_a_child(work)
    assert {str(path.relative_to(store)) for path in store.rglob("*")} == {
        "appended", "replaced", "newer", "newer/moved", "older folder", "older folder/inner",
    }  # fmt: skip


def test_tensors_that_native_code_saves_are_removed_too(store):
    import safetensors.torch
    import torch

    def work(_):
        torch.save(torch.ones(1), store / "a.pt")
        safetensors.torch.save_file({"kv": torch.ones(1)}, store / "b.safetensors")
        return len(os.listdir(store))

    assert (in_a_child(work), os.listdir(store)) == (2, [])


def test_a_slow_import_is_no_hang(tmp_path, monkeypatch):
    for number in range(30):
        (tmp_path / f"slow_{number}.py").write_text("import time; time.sleep(0.03)")
    monkeypatch.syspath_prepend(tmp_path)

    def work(watcher):
        watcher.pulse()
        return len([__import__(f"slow_{number}") for number in range(30)])

    assert in_a_child(work, patience_s=0.5) == 30


def is_gone(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    return True


def test_the_processes_that_a_scenario_starts_end_with_it():
    pid = in_a_child(lambda _: os.posix_spawnp("sleep", ["sleep", "600"], os.environ))
    wait_for(lambda: is_gone(pid), "its end")


class WaitsAtAGate(Router):
    """From its third request on, until it is ended."""

    calls = 0

    def choose(self, prompt, up):
        self.calls += 1
        if self.calls == 3:
            Path(os.environ["STORE"], "pid").write_text(f"{os.getpid()}\n")
            time.sleep(600)
        return up[0]


@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGTERM])
def test_a_run_that_goes_on_keeps_its_violations_however_it_is_ended(store, tmp_path, stop):
    settings = [*SMALL, named(WaitsAtAGate), "workers={colocated: 1}", "workload.concurrency=1"]
    settings += ["on_violation=continue", "faults=[{kind: corrupt, request: 0}]"]
    command = [*KVRIG, "run", "demo", *[f"--set={each}" for each in settings], "--out", tmp_path / "out"]
    environment = os.environ | {"TMPDIR": str(tmp_path), "PYTHONPATH": str(Path(__file__).parents[2])}
    with subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL) as run:
        pid = int(wait_for(lambda: (store / "pid").exists() and (store / "pid").read_text(), "the gate"))
        wait_for(lambda: read_summary(tmp_path / "out")["violations"], "the saved violation")
        run.send_signal(stop)
    wait_for(lambda: is_gone(pid), "the end of the child")
    summary = read_summary(tmp_path / "out")
    assert summary["violations"][0]["check"] == "content" and not summary["complete"]
    assert stop == signal.SIGKILL or (run.returncode, summary["requests"]["finished"]) == (1, 2)


class FailsOnlyOnce(Router):
    """A file that was there before carries its state."""

    def choose(self, prompt, up):
        state = Path(os.environ["STORE"], "state")
        if not state.read_text():
            state.write_text("used")
            raise KeyError
        return up[0]


def test_a_finding_that_does_not_replay_is_no_violation_and_no_pass(store, tmp_path):
    (store / "state").touch()
    found = api.hunt("demo", [*SMALL, named(FailsOnlyOnce), "search.vary=[]"], out=tmp_path / "out")
    assert (found.exit_status, found.summary["findings"][0]["replayed"]) == (3, False)
    assert "does not replay in a fresh process" in found.summary["stopped"]


def test_a_part_that_no_other_process_can_import_still_fails_its_hunt(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "notebook", sys.modules[__name__])
    found = api.hunt("demo", [*SMALL, "parts=['notebook:RouterRaises']", "search.vary=[]"], out=tmp_path)
    assert found.exit_status == 1 and "replayed in a fork" in found.summary["warnings"][0]


def test_a_part_that_exits_as_it_is_imported_is_bad_input(tmp_path, monkeypatch):
    (tmp_path / "leaves.py").write_text("raise SystemExit(0)")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(api.InputError, match="SystemExit"):
        api.run("demo", ["parts=['leaves:Part']"], out=tmp_path / "out")
