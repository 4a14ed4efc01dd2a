"""Every shipped finding of wrong KV has a patch, whose header says what it is for."""

import pytest

from cluster.config.file import load_config, shipped_configs
from tests.support.patches import PATCHES, repros_of

WRONG_KV = ("content/", "race/", "zeroing/", "publish/", "output/")
REPROS = {
    name: load_config(name).fails
    for name, path in shipped_configs().items()
    if path.parent.name in ("vllm", "sglang")
}
WITHOUT_A_PATCH = {
    "sglang-write-outlives-hold": "SGLang documents this limit. Prefill never confirms that a failed write "
    "has stopped, so to hold the pages until it does would lose them for good",
}


def test_every_finding_of_wrong_kv_has_one_patch_or_a_reason():
    wrong_kv = [name for name, fails in REPROS.items() if fails.finding.startswith(WRONG_KV)]
    covered = [*repros_of(PATCHES.values()), *WITHOUT_A_PATCH]
    assert [name for name in wrong_kv if covered.count(name) != 1] == []
    assert set(covered) <= set(REPROS)


@pytest.mark.parametrize("name", PATCHES)
def test_a_patch_gives_its_cause_in_a_sentence_and_is_for_the_newest_release_that_fails(name):
    patch = PATCHES[name]
    cause, effect, fields, *_ = patch.path.read_text().split("\n\n")
    assert cause.endswith(".") and ". " not in " ".join(cause.split())
    assert effect.endswith(".") and fields.startswith("Applies-to: ")
    assert patch.fixes[0] == name
    assert {REPROS[repro].releases[-1] for repro in patch.fixes} == {patch.engine[1].rpartition(".")[0]}
    assert all(PATCHES[required].engine == patch.engine for required in patch.requires)
