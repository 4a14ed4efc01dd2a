"""Which faults a hunt of a slow engine adds, from what has fired so far."""

from collections import Counter
from random import Random

from msgspec.structs import replace

from cluster.config.file import load_config
from cluster.protocol.faults import Fault
from cluster.search.fault_odds import FaultOdds
from cluster.search.scenarios import scenario
from cluster.search.trial import Trial

KINDS = ["abort", "error", "reject", "retry"]
CONFIG = scenario(load_config("everything", [f"search.faults={KINDS}"]), 0)


def having(*kinds):
    return replace(CONFIG, faults=tuple(Fault(kind=kind, when="handoff", request=0) for kind in kinds))


def added(lessons):
    """The kinds that come to stand beside an abort."""
    odds, rng = FaultOdds(), Random(0)
    for kinds, trial in lessons * 30:
        for ms in 50, 750:
            faults = tuple(replace(each, ms=ms) for each in having(*kinds).faults)
            odds.learn(replace(CONFIG, faults=faults), trial)
    return Counter(odds.with_one_more(having("abort"), rng).faults[1].kind for _ in range(40))


def test_a_fault_that_never_fires_or_always_ends_in_a_finding_is_seldom_added():
    fired = Trial(fired=((0, 0),))
    hidden = Trial(fired=((0, 0),), finding="progress/stuck")
    kinds = added([(["abort"], fired), (["retry"], fired), (["error"], Trial()), (["reject"], hidden)])
    assert kinds["error"] + kinds["reject"] <= 2


def test_a_pair_that_has_not_fired_together_comes_first():
    both = Trial(fired=((0, 0), (1, 0)))
    pairs = [
        ["abort", "abort"],
        ["abort", "error"],
        ["abort", "reject"],
        ["error", "retry"],
        ["reject", "retry"],
    ]
    assert added([(pair, both) for pair in pairs]).most_common(1)[0][0] == "retry"


def test_a_scenario_with_no_fault_gets_none():
    assert FaultOdds().with_one_more(having(), Random(0)).faults == ()
