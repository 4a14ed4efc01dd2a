import pytest

from cluster import api


@pytest.mark.parametrize(
    ("config", "bug", "check"),
    [
        ("zeroing", "zero-by-token-range", "race"),
        ("completions", "assert-on-stray-completion", "crash"),
        ("offload", "offload-partial-on-error", "publish"),
        ("hashes", "early-hashes-on-step", "publish"),
        ("experts", "experts-by-slot", "experts"),
    ],
)
def test_each_behaviour_holds_until_its_bug_is_on(tmp_path, config, bug, check):
    clean = api.run(config, out=tmp_path / "clean")
    assert clean.ok
    assert clean.summary["warnings"] == []
    assert api.run(config, [f"bugs=[{bug}]"], out=tmp_path / "bug").summary["violations"][0]["check"] == check
