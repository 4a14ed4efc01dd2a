"""The shipped corpus, and `hunt --base`, on vLLM."""

import pytest

from cluster.config.file import load_config
from cluster.driver.experiment import prepare
from cluster.search.gate.aim import AimedPlanner
from cluster.search.gate.change import Change
from cluster.search.gate.trees import Trees
from cluster.search.plan import Planner
from cluster.search.trial import Trial, with_inline_requests
from cluster.subjects.vllm.transfer_config import connectors_of
from tests.search.changes.edits import CHANGES
from tests.search.changes.measure import start_hunt, trees
from tests.support.command import read_summary
from tests.support.vllm import needs_vllm, release

pytestmark = needs_vllm


def hunted(*settings):
    return with_inline_requests(prepare(load_config("vllm", settings)))


def change(name):
    if release() != 36:
        pytest.skip("the changes are written for 0.36")
    return CHANGES[name]


@pytest.mark.parametrize(
    ("settings", "is_first"),
    [([], True), (["search.vary=[workload]"], False), (["engine.block_size=8"], False)],
)
def test_the_corpus_comes_first_unless_it_would_undo_a_setting(settings, is_first):
    planner, trial = Planner(hunted(*settings)), Trial()
    planner.plan()
    planner.ended(trial)
    assert trial.coverage["phase.corpus"] == is_first


def test_the_first_scenarios_have_the_connector_that_changed(tmp_path):
    base, changed = trees(change("two-savers-count-as-one"), tmp_path)
    planner = AimedPlanner(hunted(), Change(Trees(base, [changed / "vllm"])))
    for config in [planner.plan() for _ in range(8)]:
        assert len(connectors_of(config)) > len(config.rank_counts)  # so under a `MultiConnector`


def test_moving_the_assertion_of_a_known_crash_is_no_regression(tmp_path):
    options = "--scenarios", "1", "--jobs", "1", "--set", "search.vary=[]"
    start_hunt(
        change("assertion-moves-to-a-helper"), tmp_path, *options, config="vllm-reset-with-experts"
    ).wait()
    summary = read_summary(tmp_path / "out")
    assert summary["violations"] == [] and summary["changed_lines"]["missed"] == []
    findings = [(each["id"], each["on_base"]) for each in summary["findings"]]
    assert findings == [("crash/AssertionError-in-worker._check_step@OffloadingConnector", True)]


@pytest.mark.slow
def test_a_crash_as_the_engine_starts_is_a_regression(tmp_path):
    options = "--scenarios", "1", "--jobs", "1", "--set", "search.vary=[]", "--set", "model=tiny-mla"
    assert start_hunt(change("raises-with-mla"), tmp_path, *options, config="vllm-nixl").wait() == 1
    (finding,) = read_summary(tmp_path / "out")["findings"]
    assert finding["id"].startswith("crash/KeyError-in-connector.") and finding["replayed"]
