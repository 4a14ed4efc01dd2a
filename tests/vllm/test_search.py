"""The search on vLLM: what it finds unaided, and that it finds bugs put into vLLM."""

from importlib import import_module

import pytest

from cluster.search.trial import run_scenario, try_scenario
from cluster.subjects.registry import SUBJECTS
from cluster.subjects.vllm.simulator import import_for_simulator
from tests.support.vllm import (
    CACHE,
    SCHEDULER,
    first_violation,
    needs_vllm,
    one_choice_each,
    release,
    scenarios,
    wrap,
)

pytestmark = needs_vllm
VARY = "search.vary=[pool, policies, workload, faults, timing]"


def test_one_full_group_under_nixl_survives_every_fault_that_spares_leases_and_the_contract():
    kinds = ["transfer_fail", "evict", "reset"]
    faults = f"search.faults={kinds}"

    def in_time(config):
        return config.cost.slowest_ms < 1000 * config.transfer.lease_s

    def whole_prompts(config):
        """Streaming sessions crash or hang vLLM with no fault."""
        return not any(request.pieces for request in config.workload.requests)

    drawn = filter(whole_prompts, scenarios(30, "vllm", VARY, faults, "engine.block_size=3"))
    results = [run_scenario(config) for config in drawn if one_choice_each(config) and in_time(config)]
    assert [violation for result in results for violation in result.violations] == []
    assert {fired.kind for result in results for fired in result.faults} == set(kinds)


def forcing(**forced):
    return lambda original, *arguments, **options: original(*arguments, **{**options, **forced})


BUGS = {
    "zeroes what a load writes": (CACHE, "allocate_slots", forcing(skip_zeroing_group_ids=())),
    "frees in mid-load": (SCHEDULER, "_free_request", forcing(delay_free_blocks=False)),
    "caches before a load ends": (CACHE, "allocate_slots", forcing(delay_cache_blocks=False)),
    "frees under a step in flight": (SCHEDULER, "_request_blocks_can_be_freed", lambda *_: True),
    "trusts a failed load": (SCHEDULER, "_handle_failed_recving", lambda *_: set()),
}
# These need a fault and a hand-off, which few fresh draws of every connector and deployment bring together.
NARROWER = {
    "frees under a step in flight": ("vllm-nixl", VARY, "search.faults=[abort, error, transfer_fail]"),
    "trusts a failed load": (
        "vllm-nixl",
        VARY,
        "search.faults=[transfer_fail]",
        "groups=[{kind: full}, {kind: window, window: 64}]",
    ),
}


@pytest.mark.parametrize("bug", BUGS)
def test_a_bug_put_into_vllms_scheduler_is_found(bug):
    for number, config in enumerate(scenarios(500, *NARROWER.get(bug, ()))):
        with pytest.MonkeyPatch.context() as patch:
            wrap(patch, *BUGS[bug])
            violation = try_scenario(config).violation  # None if vLLM refuses to start
        if violation and not first_violation(config):
            print(bug, number, violation.message)
            assert "TypeError" not in violation.message, "the bug no longer fits vLLM's signature"
            return
    pytest.fail("no scenario fails only with the bug")


def test_what_a_hunt_imports_ahead_is_all_in_the_newest_release():
    """The warm-up passes over a module that is gone, and each scenario would then pay for its successor."""
    if release() < 36:
        pytest.skip("an older release lacks some")
    import_for_simulator(False)
    assert all(map(import_module, SUBJECTS["vllm"].lazy_imports))
