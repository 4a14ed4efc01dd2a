"""The shipped patches for SGLang."""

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

NAMES = [name for name in PATCHES if name.startswith("sglang-")]
FAILS_A_REQUEST = {"sglang-lost-first-token": "its token is lost"}


@pytest.mark.parametrize("name", NAMES)
def test_a_patch_applies(name):
    assert_applies(PATCHES[name])


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_its_repros_fail_before_a_patch_and_pass_after_it(name):
    assert_pass(before_and_after(PATCHES[name]), fails_a_request=FAILS_A_REQUEST)


@pytest.mark.slow
def test_the_patches_work_together_and_a_healthy_config_still_loads():
    engine = PATCHES[NAMES[0]].engine
    patches = patches_for(engine)
    assert_pass(outcomes(engine, patches, [*repros_of(patches), "sglang"]), fails_a_request=FAILS_A_REQUEST)
