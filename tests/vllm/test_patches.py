"""The shipped patches for vLLM and LMCache, each on the release that it names."""

import pytest

from tests.support.patches import (
    PATCHES,
    assert_applies,
    assert_pass,
    before_and_after,
    outcomes,
    patches_for,
    repros_of,
)

NAMES = [name for name in PATCHES if name.startswith("vllm-")]
LOADS_NOTHING = {
    "vllm-failed-load-behind-window": "its only load fails",
    "vllm-read-outlives-error": "its only load fails",
    "vllm-mooncake-unlike-dcp": "the patch refuses the load",
    "vllm-mooncake-token-major-ranks": "the patch refuses the load",
    "vllm-moriio-write-retry": "the retry computes its prompt",
    "vllm-lmcache-shares-adapters": "the only load was the wrong one",
    "vllm-half-written-store": "it only stores",
    "vllm-lmcache-window-store": "it only stores",
    "vllm-priority-caches-unwritten": "it only stores",
    "vllm-zero-before-store": "it only stores",
    "vllm-session-keeps-dropped-hash": "it has no connector",
    "vllm-session-keeps-dropped-state": "it has no connector",
}
FAILS_A_REQUEST = {
    "vllm-half-written-store": "that is its fault",
    "vllm-moriio-read-after-restart": "the KV died with its worker",
}
# By release, configs of the connectors that its patches change.
HEALTHY = {
    "0.36.0": [
        "vllm-nixl",
        "vllm-nixl-push",
        "vllm-mooncake",
        "vllm-mooncake-pull",
        "vllm-mooncake-store",
        "vllm-moriio-read",
        "vllm-moriio-write",
        "vllm-multi",
        "vllm-offloading",
    ],
    "0.35.0": ["vllm-nixl-push", "vllm-moriio-read", "vllm-offloading"],
    "0.34.0": ["vllm-nixl"],
    "0.33.0": ["vllm-lmcache-in-process", "vllm-offloading"],
    "0.31.0": ["vllm-nixl"],
}


@pytest.mark.parametrize("name", NAMES)
def test_a_patch_applies(name):
    assert_applies(PATCHES[name])


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_its_repros_fail_before_a_patch_and_pass_after_it(name):
    assert_pass(before_and_after(PATCHES[name]), LOADS_NOTHING, FAILS_A_REQUEST)


@pytest.mark.slow
@pytest.mark.parametrize("engine", sorted({PATCHES[name].engine for name in NAMES}), ids="-".join)
def test_a_releases_patches_work_together_and_healthy_configs_still_load(engine):
    patches, healthy = patches_for(engine), HEALTHY[engine[1]]
    patched = outcomes(engine, patches, [*repros_of(patches), *healthy])
    for name in healthy:
        outcome = patched.pop(name)
        assert outcome.finding is None and outcome.loads, "\n".join([name, *outcome.story])
    assert_pass(patched, LOADS_NOTHING, FAILS_A_REQUEST)
