import html
import json
import multiprocessing
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from cluster import api
from cluster.config.file import load_config
from cluster.protocol.config import Search
from cluster.protocol.faults import ARMED_KINDS, points

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    return api.hunt("everything", out=tmp_path_factory.mktemp("hunt"), scenarios=2000).summary


def test_the_real_engine_survives_the_general_search(clean):
    assert clean["violations"] == []
    assert clean["scenarios"] == 2000


def test_most_requests_finish(clean):
    assert clean["requests"]["finished"] > 0.8 * clean["requests"]["submitted"]


def test_every_fault_fires_at_every_point_where_it_applies(clean):
    wanted = {f"fault.{kind}.{when}" for kind in Search().kinds for when in points(kind)}
    wanted |= {f"fault.{kind}.timed" for kind in Search().kinds if kind != "reject"}
    # A message fault that is armed so late may have no message left to strike.
    wanted -= {f"fault.{kind}.{when}" for kind in ARMED_KINDS for when in ("preempted", "recomputing")}
    assert wanted - set(clean["coverage"]) == set()


def test_every_marked_branch_is_reached(clean):
    sources = [
        path for folder in ("cluster/engine", "prefill", "decode") for path in (ROOT / folder).rglob("*.py")
    ]
    marks = {name for path in sources for name in re.findall(r'\.mark\("(\w+)"\)', path.read_text())}
    assert len(marks) > 15
    assert {f"mark.{name}" for name in marks} - set(clean["coverage"]) == set()


def digest(folder, hash_seed, *settings):
    command = [
        Path(sys.executable).with_name("kvrig"),
        "run",
        "demo",
        "--set",
        "runtime=sim",
        "--out",
        folder,
    ]
    for setting in settings:
        command += ["--set", setting]
    subprocess.run(command, env={**os.environ, "PYTHONHASHSEED": hash_seed}, check=True, capture_output=True)
    return json.loads((folder / "summary.json").read_text())["digest"]


def test_one_seed_gives_one_digest_in_any_process(tmp_path):
    busy = "workers={prefill: 2, decode: 2}", "offload.blocks=64", "engine.draft_tokens=2"
    first = digest(tmp_path / "a", "1", *busy)
    assert digest(tmp_path / "b", "2", *busy) == first
    assert digest(tmp_path / "c", "1", *busy, "seed=1") != first


def test_more_processes_find_the_same_repro(tmp_path):
    for jobs in 1, 2:
        api.hunt("everything", ["bugs=[store-after-preempt]"], out=tmp_path / str(jobs), jobs=jobs)
    assert (tmp_path / "1/repro.yaml").read_text() == (tmp_path / "2/repro.yaml").read_text()


def test_a_hunt_writes_a_repro_that_run_replays_and_a_numbered_story(tmp_path):
    found = api.hunt("everything", ["bugs=[free-on-abort-mid-load]"], out=tmp_path / "hunt")
    assert found.exit_status == 1
    replayed = api.run(found.folder / "repro.yaml", out=tmp_path / "replay")
    assert replayed.summary["violations"][0] == found.summary["violations"][0]
    assert api.run(found.folder / "repro.yaml", ["bugs=[]"], out=tmp_path / "fixed").ok
    opening, _, text = (found.folder / "story.txt").read_text().partition("\n\n")
    assert opening.startswith(f"[other-request-kv] {found.summary['findings'][0]['title']}\n")
    story = text.splitlines()
    assert [int(line.split(".")[0]) for line in story] == list(range(1, len(story) + 1))
    assert any("FAULT" in line for line in story)
    assert story[1] in html.unescape((found.folder / "report.html").read_text())
    assert any(line.endswith(found.summary["violations"][0]["message"]) for line in story[:-1])
    assert ". harm: " in story[-1]


def test_a_hunt_keeps_what_it_is_not_told_to_vary(tmp_path):
    settings = ["bugs=[zero-by-token-range]", "search.vary=[timing]"]
    found = api.hunt("demo", settings, out=tmp_path / "hunt")
    assert found.summary["scenarios"] == 1
    replayed = api.run(found.folder / "repro.yaml", out=tmp_path / "replay").summary
    assert replayed["requests"]["submitted"] <= 2
    assert replayed["violations"][0]["check"] == "race"


def test_a_hunt_can_go_on_and_group_its_findings(tmp_path):
    settings = ["bugs=[assert-on-stray-completion, store-last-sampled-token]"]
    found = api.hunt("everything", settings, out=tmp_path, scenarios=60, keep_going=True)
    assert found.summary["scenarios"] == 60
    assert {violation["check"] for violation in found.summary["violations"]} == {"crash", "publish"}
    assert all((tmp_path / finding["repro"]).exists() for finding in found.summary["findings"])
    assert sum(finding["scenarios"] for finding in found.summary["findings"]) > len(found.summary["findings"])


def test_a_time_limit_ends_a_hunt(tmp_path):
    assert api.hunt("everything", out=tmp_path, seconds=0.001).summary["scenarios"] >= 1


def test_a_hunt_whose_helper_dies_keeps_its_findings(tmp_path):
    def kill_the_helpers(done, total):
        for child in multiprocessing.active_children() if done == 20 else ():
            child.kill()

    options = {"scenarios": 10**6, "jobs": 2, "keep_going": True, "on_progress": kill_the_helpers}
    found = api.hunt("everything", ["bugs=[lookup-pin-leak]"], out=tmp_path, **options)
    assert "helper process died" in found.summary["stopped"]
    assert (tmp_path / "repro.yaml").exists()


def test_groups_that_need_more_blocks_than_the_config_has_raise_no_alarm(tmp_path):
    settings = [
        "model=tiny-dense",
        "engine.blocks=32",
        "search.vary=[groups]",
        "workload.synthetic.requests=1",
    ]
    assert api.hunt("everything", settings, out=tmp_path, scenarios=5).ok


def test_a_repro_that_needs_one_request_after_another_waits_for_it_and_not_for_a_time(tmp_path):
    request = "prompt_token_ids: [1, 2, 3, 4, 5, 6, 7, 8, 9], max_tokens: 1"
    gaps = f"workload={{requests: [{{{request}}}, {{{request}, at_ms: 500}}]}}"
    found = api.hunt(
        "stale-ring-on-hit",
        [gaps, "search.vary=[]", "engine.max_batched_tokens=512", "engine.max_seqs=64", "engine.blocks=64"],
        out=tmp_path,
        scenarios=1,
    )
    workload = load_config(found.folder / "repro.yaml").workload
    assert (workload.concurrency, [request.at_ms for request in workload.requests]) == (1, [0, 0])


def test_a_made_up_prompt_that_is_longer_than_the_context_raises_no_alarm(tmp_path):
    long = "workload={synthetic: {requests: 1, prompt_tokens: 9000, output_tokens: 3}}"
    settings = ["runtime=sim", "search.vary=[timing]", "faults=[]", "engine.blocks=2000", long]
    outcome = api.hunt("demo", settings, out=tmp_path, scenarios=1)
    assert outcome.ok and outcome.summary["coverage"]["requests.submitted"]
