import json
from pathlib import Path

import pytest

from cluster import api
from cluster.engine.kv.pool import Pool
from cluster.plugin import Connector, Copy, CopyDone, Memory, Router
from cluster.search import isolated, plan

EXAMPLES = Path(__file__).parents[2] / "docs/examples"
CONFIG = EXAMPLES / "my_parts.yaml"


class AlwaysLast(Router):
    def choose(self, prompt, up):
        return up[-1]


@pytest.fixture(autouse=True)
def on_path(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)


@pytest.fixture
def in_one_process(monkeypatch):
    """For long hunts of the examples, which keep no state: a fork of this large process is slow."""
    monkeypatch.setattr(isolated, "runs_foreign_code", lambda config: False)


class NeverBuilt(Pool):
    pass


class Restless(Connector):
    """Once a request has come, it copies one block to the host again and again."""

    def arrived(self, seq):
        me = self.out.me
        ends = {"source": Memory(me), "target": Memory(me, "host"), "target_blocks": (0,)}
        self.out.emit(Copy(transfer=self.out.next_transfer(), request=0, source_blocks=(63,), **ends))

    def on_event(self, event):
        if isinstance(event, CopyDone):
            self.arrived(None)
        return isinstance(event, CopyDone)


def rows(outcome):
    return [json.loads(line) for line in (outcome.folder / "requests.jsonl").read_text().splitlines()]


def test_the_example_policy_and_connector_are_used(tmp_path):
    outcome = api.run(CONFIG, out=tmp_path)
    long, short = rows(outcome)
    assert outcome.ok
    assert short["end_ms"] < long["end_ms"]
    assert outcome.summary["zeroing"]["full"]["exempt"] == 2


def test_the_example_connector_survives_a_hunt(tmp_path):
    outcome = api.hunt(CONFIG, out=tmp_path, scenarios=200)
    assert outcome.ok
    assert outcome.summary["transfers"]["count"] > 0


def test_a_hunt_finds_the_example_bug(tmp_path, in_one_process):
    outcome = api.hunt(CONFIG, ["parts=[]", "bugs=['my_parts:KeepsLastSampledToken']"], out=tmp_path)
    assert outcome.summary["violations"][0]["check"] in ("race", "content")
    assert "lease" not in outcome.summary["findings"][0]["id"]  # its one worker has none


def test_a_router_of_ones_own_chooses_the_worker(tmp_path):
    outcome = api.run(CONFIG, ["workers.colocated=3", f"parts=['{__name__}:AlwaysLast']"], out=tmp_path)
    assert [row["workers"] for row in rows(outcome)] == [["colocated-2"]] * 2


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("bugs=[zero-by-token-rang]", "did you mean 'zero-by-token-range'"),
        ("parts=[my_parts]", "not of the form module:name"),
        ("parts=['no_such_module:A']", "is its folder on PYTHONPATH"),
        ("parts=['my_parts:Missing']", "has no attribute 'Missing'"),
        ("parts=['pathlib:Path']", "not a subclass"),
        (f"bugs=['{__name__}:NeverBuilt']", "a part that can be replaced"),
    ],
)
def test_a_part_that_cannot_be_used_is_refused_before_the_run(tmp_path, setting, message):
    with pytest.raises(api.InputError, match=message):
        api.run(CONFIG, [setting], out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_connector_that_copies_for_ever_is_reported_however_quick_its_copies_are(tmp_path):
    settings = [f"parts=['{__name__}:Restless']", "engine.blocks=64", "checks=false"]
    (violation,) = api.run(CONFIG, settings, out=tmp_path).summary["violations"]
    assert violation["check"] == "progress" and "producing a token" in violation["message"]


def test_the_example_connector_keeps_within_the_stored_routed_experts(tmp_path, in_one_process):
    settings = ["model=tiny-moe", "groups=[{kind: full}]", "capture_experts=true"]
    assert api.hunt(CONFIG, settings, out=tmp_path, scenarios=300).ok


def test_the_lines_of_a_part_guide_its_hunt_whatever_the_jobs(tmp_path, monkeypatch):
    monkeypatch.setattr(plan, "_BEFORE_PROBES", 2)
    monkeypatch.setattr(plan, "_EARLY", ("swarm", "guided"))
    one, three = (api.hunt(CONFIG, out=tmp_path / str(n), scenarios=24, jobs=n).summary for n in (1, 3))
    assert one["coverage"]["phase.lines"] and one["coverage"] == three["coverage"]
