"""The shipped repros of what the search finds in vLLM."""

import re
from importlib.metadata import version
from pathlib import Path

import pytest

from tests.support.vllm import needs_vllm, run

ROOT = Path(__file__).parents[2]
CHECKS = dict(re.findall(r"^\| `(vllm-[a-z-]+)` \| `(\w+)` \|", (ROOT / "docs/vllm.md").read_text(), re.M))
MODELLED = ("vllm-zero-before-store", "vllm-read-after-lease")


def test_the_docs_explain_every_shipped_repro():
    assert set(CHECKS) == {path.stem for path in (ROOT / "configs/vllm").iterdir()}


@needs_vllm
@pytest.mark.parametrize("name", CHECKS)
def test_a_repro_fails_its_check_and_says_where_the_cause_lies(name):
    violations = run(name).violations
    if name == "vllm-load-over-store" and not version("vllm").startswith("0.32."):
        assert violations == []
        return
    assert violations[0].check == CHECKS[name]
    assert ("It lies in the modelled worker side" in violations[0].note) == (name in MODELLED)
    assert ("broke vLLM's contract" in violations[0].note) == (name == "vllm-repeated-completion")


@needs_vllm
def test_the_older_model_runner_flushes_before_it_zeroes():
    assert run("vllm-zero-before-store", "vllm.model_runner=1").violations == []
