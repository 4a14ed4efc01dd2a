"""Ids, `--known`, and what a hunt leaves when it is stopped."""

import json
import math
import shutil
import time
from collections import Counter
from pathlib import Path

import pytest
import yaml

from cluster import api
from cluster.config.file import load_config
from cluster.engine.policy import Policy
from cluster.protocol.errors import InputError
from cluster.protocol.results import RunResult, Violation
from cluster.report.facts import facts
from cluster.runtime import fatal
from cluster.search import hunt, shrink
from cluster.search.identity import finding_id
from cluster.search.plan import Planner
from cluster.search.runner import trials
from cluster.search.trial import try_scenario
from cluster.subjects.builtin import BuiltinSubject

FREQUENT = "bugs=[store-last-sampled-token]"


def ids(outcome):
    return [(finding["id"], finding["known"]) for finding in outcome.summary["findings"]]


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    return api.hunt("everything", [FREQUENT], out=tmp_path_factory.mktemp("first"))


def test_a_crash_is_named_by_its_function_and_not_by_line_worker_or_request():
    def crash(worker, place, request):
        violation = Violation("crash", f"{worker} died: KeyError at {place}: {request}")
        return finding_id(
            RunResult(records=[], violations=[violation], faults=[], counters=Counter()), [], None
        )

    assert crash("decode-0", "a.py:10 in f", 3) == "crash/KeyError-in-a.f"
    assert crash("prefill-1#2", "v1/a.py:99 in f", 41) == "crash/KeyError-in-a.f"
    assert crash("decode-0", "a.py:10 in g", 3) == "crash/KeyError-in-a.g"


def test_the_catalogue_keeps_its_ids():
    """Users keep ids in their lists of known findings, so a change here breaks their CI."""
    kept = yaml.safe_load(Path(__file__).with_name("ids.yaml").read_text())
    assert {name: try_scenario(load_config(name)).finding for name in kept} == kept


@pytest.mark.parametrize("bug", ["zero-by-token-range", "lookup-pin-leak", "stale-ring-on-hit"])
def test_one_cause_is_one_finding_on_any_seed_and_after_shrinking(bug):
    found = []
    for seed in range(2):
        results = trials(Planner(load_config("everything", [f"bugs=[{bug}]", f"seed={seed}"])), 25, 1, None)
        found += [trial.finding for _, trial in results if trial.finding]
    assert len(found) > 2
    assert set(found) == {try_scenario(load_config(bug)).finding}


def test_a_known_finding_is_counted_on_another_seed_and_neither_shrunk_nor_failed(
    first, tmp_path, monkeypatch
):
    monkeypatch.delattr(shrink.Shrinker, "run")
    again = api.hunt("everything", [FREQUENT, "seed=7"], out=tmp_path, scenarios=40, known=first.folder)
    assert again.ok
    assert ids(again) == [(ids(first)[0][0], True)]
    assert again.summary["findings"][0]["scenarios"] > 1
    assert not (tmp_path / "repro.yaml").exists()


def test_a_known_finding_does_not_hide_a_new_one(first, tmp_path):
    (tmp_path / "known.yaml").write_text(f"# triaged\n- {ids(first)[0][0]}\n")
    bugs = "bugs=[store-last-sampled-token, assert-on-stray-completion]"
    found = api.hunt(
        "everything",
        [bugs],
        out=tmp_path / "out",
        known=tmp_path / "known.yaml",
        scenarios=20,
        keep_going=True,
    )
    assert found.exit_status == 1
    assert [known for _, known in ids(found)] == [False, True]
    assert try_scenario(load_config(found.folder / "repro.yaml")).finding == ids(found)[0][0]


def test_a_folder_from_before_ids_is_known_by_its_repros(tmp_path):
    stored = Path(__file__).parents[1] / "stored/format-1/hunt"
    found = api.hunt(stored / "repro.yaml", ["search.vary=[]"], out=tmp_path, scenarios=1, known=stored)
    assert not found.summary["violations"]
    assert [known for _, known in ids(found)] == [True]


@pytest.mark.parametrize("key", ["parts", "bugs"])
def test_a_known_folder_cannot_have_its_code_run(tmp_path, monkeypatch, key):
    folder = shutil.copytree(Path(__file__).parents[1] / "stored/format-1/hunt", tmp_path / "known")
    (folder / "planted.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')\nclass Part: ...")
    repro = yaml.safe_load((folder / "repro.yaml").read_text()) | {"bugs": [], key: ["planted:Part"]}
    (folder / "repro.yaml").write_text(yaml.safe_dump(repro))
    (tmp_path / "ran").write_text("not run")
    monkeypatch.syspath_prepend(folder)
    found = api.hunt("everything", out=tmp_path / "out", scenarios=1, known=folder)
    assert (tmp_path / "ran").read_text() == "not run"
    assert "has no id" in found.summary["warnings"][0]


def test_a_hunt_that_mostly_ends_in_known_findings_is_no_pass(first, tmp_path):
    repro = first.folder / "repro.yaml"
    found = api.hunt(repro, ["search.vary=[]"], out=tmp_path, scenarios=1, known=first.folder)
    assert found.exit_status == 3 and "1 ended in a known finding" in found.summary["stopped"]


@pytest.mark.parametrize(("text", "message"), [("a: b", "YAML list"), ("- a\n- {id: b}", "line 2")])
def test_a_bad_list_of_known_findings_is_refused(tmp_path, text, message):
    (tmp_path / "known.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        api.hunt("everything", out=tmp_path / "out", known=tmp_path / "known.yaml")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("stop", ["time", "signal"])
def test_a_hunt_stopped_in_mid_shrink_leaves_its_best_repro(tmp_path, monkeypatch, stop):
    said, saved, smaller = [], [], []

    def until_it_is_smaller(config, deadline):
        saved.append(json.loads((tmp_path / "summary.json").read_text())["findings"][0]["id"])
        if len(smaller) < 2:
            trial = try_scenario(config, deadline)
            smaller.extend([config] if trial.finding == saved[0] else [])
            return trial
        if stop == "signal":
            raise KeyboardInterrupt
        monkeypatch.setattr(time, "monotonic", lambda: deadline + 1)
        return try_scenario(config, deadline)

    monkeypatch.setattr(shrink, "try_isolated", until_it_is_smaller)
    found = api.hunt("everything", [FREQUENT], out=tmp_path, seconds=600, on_status=said.append)
    (finding,) = found.summary["findings"]
    assert (found.exit_status, finding["shrunk"]) == (1, False)
    assert saved[0] == finding["id"] and finding["id"] in said[0]
    repro = load_config(tmp_path / "repro.yaml")
    assert repro == smaller[-1]
    assert try_scenario(repro).finding == finding["id"]


def test_a_finding_outlives_an_error_of_kvrigs_own_while_it_is_shrunk(tmp_path, monkeypatch):
    monkeypatch.setattr(shrink, "try_isolated", lambda *_: 1 / 0)
    found = api.hunt("everything", [FREQUENT], out=tmp_path)
    assert found.exit_status == 1
    assert "ZeroDivisionError" in found.summary["stopped"]
    assert (tmp_path / "repro.yaml").exists()


def test_shrinking_keeps_to_the_subjects_budget_and_repeats_no_trial(monkeypatch):
    tried = []
    monkeypatch.setattr(BuiltinSubject.space, "shrink_trials", 12)
    monkeypatch.setattr(shrink, "try_isolated", lambda *given: tried.append(given[0]) or try_scenario(*given))
    hunt.hunt(load_config("everything", [FREQUENT]), 200)
    assert len(tried) == len(set(map(repr, tried))) == 12


def test_kvrigs_own_engine_caught_in_a_loop_is_a_finding_even_past_the_deadline(monkeypatch):
    def next_to_admit(self, waiting):
        monkeypatch.setattr(time, "monotonic", lambda: math.inf)
        while True:
            pass

    monkeypatch.setattr(fatal, "STUCK_S", 0.25)
    monkeypatch.setattr(Policy, "next_to_admit", next_to_admit)
    trial = try_scenario(load_config("zero-by-token-range"), time.monotonic() + 600)
    assert trial.finding == "progress/never-returns" and "in next_to_admit" in trial.violation.message


@pytest.mark.parametrize(("refused", "status"), [({"push"}, 0), ({"push", "pull"}, 3)])
def test_refused_scenarios_are_counted_and_most_refused_is_no_pass(tmp_path, monkeypatch, refused, status):
    def check(self, config, layout):
        if config.workload.requests and config.transfer.mode in refused:
            raise InputError("not this mode")

    monkeypatch.setattr(BuiltinSubject, "check", check)
    found = api.hunt("everything", out=tmp_path, scenarios=20)
    assert (found.exit_status, found.summary["scenarios"]) == (status, 20)
    assert found.summary["refused"] in (range(1, 20) if status == 0 else [20])
    assert status == 0 or "not this mode" in found.summary["stopped"]
    assert found.summary["refusals"] == {"not this mode": found.summary["refused"]}
    assert f"{found.summary['refused']}: not this mode" in facts(found.summary)["Refusals"]
