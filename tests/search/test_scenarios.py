"""The three phases of the search, and how they steer."""

from collections import Counter, defaultdict
from itertools import combinations, islice
from random import Random
from statistics import median

import pytest
from msgspec.structs import replace

from cluster.config.file import dump_config, load_config
from cluster.config.rules import check_rules
from cluster.model.describe import describe
from cluster.protocol.commands import Zero
from cluster.protocol.ids import Address
from cluster.protocol.results import Violation
from cluster.protocol.subject import SearchSpace
from cluster.search import edits, plan
from cluster.search.hunt import hunt
from cluster.search.novelty import Moment, features
from cluster.search.plan import Planner
from cluster.search.runner import trials
from cluster.search.scenarios import scenario
from cluster.search.scenarios.boundary import boundary_scenarios
from cluster.search.scenarios.mutate import mutate
from cluster.search.steps import Step
from cluster.search.story import tell
from cluster.search.trial import try_scenario

EVERYTHING = load_config("everything")


def test_the_boundary_pass_ends_having_tried_each_edge_under_each_pair_of_features():
    lengths = defaultdict(set)
    for config in boundary_scenarios(EVERYTHING):
        requests = config.workload.requests
        assert len(requests) <= 3 and not config.faults
        for pair in combinations(sorted(features(config)), 2):
            lengths[pair].add(len(requests[0].prompt_token_ids))
    wanted = ["push", "tier True False", "window", "private_window", "ring", "experts True", "drafts True"]
    for pair in combinations(sorted(wanted), 2):
        assert lengths[pair] >= {1, 3, 4, 5, 7, 8, 9, 11, 12, 13}, pair
    assert 6 in lengths["private_window", "push"]  # its window


def test_the_swarm_is_mostly_tiny_and_sometimes_wide_long_or_real():
    drawn = [scenario(EVERYTHING, number) for number in range(100, 700)]
    counts = [len(config.workload.requests) for config in drawn]
    assert sum(count <= 8 for count in counts) > 540
    assert max(counts) > 64
    assert max(request.max_tokens for config in drawn for request in config.workload.requests) > 256
    assert {1, 16, 64} <= {config.engine.block_size for config in drawn}


@pytest.mark.parametrize("vary", ["[layout, groups, pool, policies, workload, faults, timing]", "[faults]"])
def test_a_mutant_is_a_config_that_loads_and_changes_only_what_may_vary(vary, tmp_path):
    base = replace(scenario(EVERYTHING, 0), search=load_config("everything", [f"search.vary={vary}"]).search)
    rng = Random(0)
    for _ in range(60):
        config = base
        for _ in range(5):
            config = mutate(config, Moment(rng.uniform(0, 50), rng.randrange(9)), rng)
            check_rules(config)
            assert edits.fits(config)
            assert all((fault.request or 0) < len(config.workload.requests) for fault in config.faults)
        assert vary != "[faults]" or replace(config, faults=base.faults) == base
    (tmp_path / "mutant.yaml").write_text(dump_config(config, defaults=False))
    assert load_config(tmp_path / "mutant.yaml") == config != base


def test_a_short_hunt_has_every_phase():
    coverage = hunt(EVERYTHING, 20).coverage
    assert all(coverage[f"phase.{phase}"] for phase in ("boundary", "swarm", "guided"))


def test_the_scenarios_do_not_depend_on_the_processes(monkeypatch):
    monkeypatch.setattr(plan, "_EARLY", ("swarm", "guided", "boundary", "guided"))

    def run(jobs):
        return [(config, trial.coverage) for config, trial in trials(Planner(EVERYTHING), 45, jobs, None)]

    assert run(2) == run(1)


def test_the_search_steers_round_a_frequent_known_finding(monkeypatch):
    base = replace(EVERYTHING, bugs=("stale-ring-on-hit",))

    def wasted():
        found = Counter(trial.finding for _, trial in islice(trials(Planner(base), 160, 1, None), 40, None))
        return found.total() - found[None]

    steered = wasted()
    monkeypatch.setattr(plan, "_TOLERATED_WASTE", 1)
    assert 0 < steered < 0.7 * wasted()


def test_the_subject_narrows_the_scenarios_of_every_phase(monkeypatch):
    def narrow(self, config, rng):
        return edits.with_engine(replace(config, capture_experts=False), steps_in_flight=1)

    monkeypatch.setattr(SearchSpace, "nearest_supported", narrow)
    monkeypatch.setattr(plan, "_EARLY", ("swarm", "boundary", "guided", "guided"))
    configs = [config for config, _ in trials(Planner(EVERYTHING), 60, 1, None)]
    assert {(config.capture_experts, config.engine.steps_in_flight) for config in configs} == {(False, 1)}


def test_a_story_has_the_sizes_the_preemption_the_free_and_the_racing_steps():
    story = try_scenario(load_config("store-after-preempt")).story
    places = [
        next(number for number, line in enumerate(story) if text in line)
        for text in ("blocks of", "<- still under way", "preempts request", "frees block", "<- races with it")
    ]
    assert places == sorted(places) and len(story) <= 25
    assert any("evicts block" in line for line in story)


def test_a_story_leaves_out_zeroing_of_no_block():
    config = load_config("store-after-preempt")
    steps = [Step(0, Address("decode-0"), "zero", (), Zero(op, (4,) * op, ((0, 0),) * op)) for op in (0, 1)]
    story = tell(config, describe(config).layout, steps, Violation("leak", "a block is held"))
    assert [line.partition(": ")[2] for line in story[1:-1]] == ["queues zeroing (op 1) of block 4"]


def test_a_subject_with_no_busy_opening_begins_with_smaller_scenarios(monkeypatch):
    def requests():
        return median(len(edits.requests_of(scenario(EVERYTHING, number))) for number in range(30))

    usual = requests()
    monkeypatch.setattr(SearchSpace, "busy_opening", 0)
    assert requests() < usual
