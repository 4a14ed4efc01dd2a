"""A spread hunt without Ray: what is sent to the nodes, and the order of results. And the default cores."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from cluster import api
from cluster.config.file import load_config
from cluster.plugin import Policy
from cluster.search import runner
from cluster.search.plan import Planner
from cluster.search.spread import parcel
from cluster.search.spread.hunt import SpreadSearch
from cluster.search.spread.node import NodeRunner
from cluster.subjects.builtin import BuiltinSubject
from tests.support.checkpoints import write_checkpoint


class WritesAFile(Policy):
    def chunk_tokens(self, seq, most):
        if seq.request.max_tokens % 2:
            Path(os.environ["STORE"]).touch()
        return super().chunk_tokens(seq, most)


class OneNode:
    """In place of Ray."""

    room = 1

    def __init__(self, node):
        self.close, self._exchange, self._new, self.out, self.alone = node.close, node.exchange, {}, {}, 0

    def start(self, number, job):
        self._new[number] = self.out[number] = job
        self.alone += job.alone
        assert len(self.out) == 1 or not any(each.alone for each in self.out.values())

    def ended(self):
        results, self._new = self._exchange(self._new), {}
        self.out = {number: job for number, job in self.out.items() if number not in results}
        return results


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(parcel, "_folder", lambda: tmp_path / "parcel")
    monkeypatch.setattr(sys, "path", [str(tmp_path / "mine"), *sys.path])
    for name in "parcel", "mine":
        (tmp_path / name).mkdir()
    return tmp_path / "parcel"


def test_scenarios_that_create_files_run_alone_and_all_come_in_order(folder, monkeypatch):
    monkeypatch.setenv("STORE", str(folder / "file"))
    base = load_config("everything", [f"parts=['{__name__}:WritesAFile']"])
    nodes = OneNode(NodeRunner(parcel.Parcel(base, None, {}), cores=2))
    spread = list(SpreadSearch(nodes).trials(Planner(base), 6, 1, None))
    assert spread == list(runner.trials(Planner(base), 6, 1, None))
    assert nodes.alone and not (folder / "file").exists()


def test_the_parcel_has_the_users_code_and_the_models_description(folder, tmp_path):
    sent = ["spread_mine/__init__.py", "spread_mine/table.json", "spread_lazy.py"]
    for name in [*sent, "spread_mine/.env", "notes.txt"]:
        (tmp_path / "mine" / name).parent.mkdir(exist_ok=True)
        (tmp_path / "mine" / name).touch()
    write_checkpoint(tmp_path / "model")
    config = load_config("everything", ["parts=['spread_mine:X']", f"model={tmp_path / 'model'}"])
    model = Path(parcel.pack(config, folder).local(config).model)
    found = {
        str(path.relative_to(folder / "code")) for path in (folder / "code").rglob("*") if path.is_file()
    }
    assert {name for name in found if name.startswith(("spread", "notes", "cluster"))} == set(sent)
    assert model.is_relative_to(folder) and json.loads((model / "config.json").read_text())
    assert not list(model.glob("*.safetensors"))


def test_a_node_whose_engine_differs_is_refused(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(BuiltinSubject, "package", "spread_engine")
    (tmp_path / "mine/spread_engine.py").write_text("A = 1")
    packed = parcel.pack(load_config("everything"), folder)
    packed.unpack()
    (tmp_path / "mine/spread_engine.py").write_text("A = 2")
    with pytest.raises(api.RunError, match="not the same code"):
        packed.unpack()


def test_a_base_is_refused_with_an_address(tmp_path):
    with pytest.raises(api.InputError, match="cannot be used with --address"):
        api.hunt("everything", base="HEAD", address="auto", out=tmp_path)


@pytest.mark.parametrize(("short_s", "helpers"), [(1e9, []), (0, [3])])
def test_by_default_only_a_long_hunt_starts_helpers(monkeypatch, short_s, helpers):
    started = []
    monkeypatch.setattr(runner, "_SHORT_HUNT_S", short_s)
    monkeypatch.setattr(runner, "usable_cores", lambda: 3)
    monkeypatch.setattr(
        runner,
        "map_in_processes",
        lambda work, batches, jobs, in_order: started.append(jobs) or (work(each) for each in batches),
    )
    base = load_config("everything")
    assert list(runner.trials(Planner(base), 4, 0, None)) == list(runner.trials(Planner(base), 4, 1, None))
    assert started == helpers


def test_the_cores_are_those_of_the_processes_affinity():
    script = (
        "import os; from cluster.runtime.processes import usable_cores; "
        "os.sched_setaffinity(0, [min(os.sched_getaffinity(0))]); print(usable_cores())"
    )
    assert subprocess.check_output([sys.executable, "-c", script]) == b"1\n"
