"""What a finding in vLLM is said to need, and the sizes that its repro ends with."""

from msgspec.structs import replace

from cluster.config.file import load_config
from cluster.driver.experiment import prepare
from cluster.protocol.results import Violation
from cluster.search.edits import least_pool
from cluster.search.shrink import Shrinker
from cluster.search.trial import Trial, try_scenario, with_inline_requests
from tests.support.vllm import needs_vllm

pytestmark = needs_vllm
FAILS = Trial(violation=Violation("content", ""), finding="content/any")


def repro(name, *overrides):
    return with_inline_requests(prepare(load_config(name, ["search.vary=[]", *overrides])))


def shrinker(config, attempt):
    """Also gives the list that gets each better repro."""
    taken = [config]
    return Shrinker(config, attempt(config, None), None, lambda each, _: taken.append(each), attempt), taken


def failing_if(holds):
    """An engine whose one bug has that condition."""
    return lambda config, _: FAILS if holds(config) else Trial()


def test_a_bug_that_traffic_shows_in_a_large_pool_does_not_need_a_small_one():
    search, taken = shrinker(repro("vllm-moriio-stop-token"), try_scenario)
    assert search.needs() == ()
    assert taken[-1].engine.blocks >= 1024 and taken[-1].engine.block_size >= 16


def test_needs_are_in_vllms_words_and_on_its_clock():
    stall = "faults=[{kind: stall, when: decode, request: 0, ms: 900}, {kind: abort, request: 0}]"
    config = repro("vllm-window-hole", stall, "transfer.lease_s=0.5", "engine.steps_in_flight=1")

    def holds(config):
        stalls = any(fault.kind == "stall" and fault.ms > 500 for fault in config.faults)
        return stalls and config.transfer.on_failure == "recompute"

    assert shrinker(config, failing_if(holds))[0].needs() == (
        "kv_load_failure_policy: recompute",
        "a stall of the GPU's kernels for 54 s (longer than the 30 s lease), during decoding",
    )


def test_a_finding_that_survives_at_no_real_size_says_so():
    config = repro("vllm-moriio-stop-token")
    (need,) = shrinker(config, failing_if(lambda each: each.engine.block_size == 4))[0].needs()
    assert need == "block_size: 4, which is less than any GPU backend takes"


def test_shrinking_keeps_to_set_ups_that_vllm_starts_with():
    config = repro("vllm-moriio-stop-token", "engine.block_size=16", "engine.blocks=64")
    long = replace(config.workload.requests[0], prompt_token_ids=(1,) * 31, max_tokens=1)
    config = replace(config, workload=replace(config.workload, requests=(long,) * 4))
    search, taken = shrinker(config, failing_if(lambda each: each.workload.requests[:3] == (long,) * 3))
    search.run()
    assert taken[-1].engine.blocks < 64
    assert all(each.engine.blocks >= least_pool(each) and each.engine.block_size == 16 for each in taken)


def test_no_setting_is_needed_for_a_failure_that_is_always_there():
    own = repro("vllm-own-connector", "faults=[]", "workload.limit=1", "vllm.extra_config={log_level: debug}")
    for config in own, repro("vllm-store-pins-preempt-for-ever"):
        assert shrinker(config, failing_if(lambda _: True))[0].needs() == ()
