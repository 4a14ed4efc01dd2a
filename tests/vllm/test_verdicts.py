"""Right code passes, wrong code fails, and the blame falls where it belongs."""

import json
import os
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import pytest

from cluster import api
from cluster.protocol.errors import RunError
from tests.support.vllm import (
    first_violation,
    needs_vllm,
    release,
    run,
    scenarios,
    wrap,
)

pytestmark = needs_vllm

EXAMPLE = "vllm-real-own-connector"
V1 = "distributed.kv_transfer.kv_connector.v1"
SHORT = "workload.limit=10"
RIGHT = ["Layerwise", "NeverBlocks", "OnDisk", "RemembersTheLatest", "OnThreads", "OnAnEventLoop"]
WRONG = {
    "GathersOnASideStream": ("race", "content"),
    "ReadsBeforeItArrives": ("content",),
    "MixesUpLayers": ("content",),
    "RemembersEveryRequest": ("leak",),
    "EndsWhenQueued": ("race", "content"),
    "LosesAnErrorInAFuture": ("crash",),
}


def named(connector):
    settings = {"kv_connector": connector, "kv_connector_module_path": "tests.vllm.connectors"}
    return f"vllm.kv_transfer_config.colocated={json.dumps(settings | {'kv_role': 'kv_both'})}"


@pytest.fixture
def example():
    release()
    from cluster.subjects.vllm.real.example import PinnedPromptStore

    return PinnedPromptStore


@pytest.mark.parametrize("connector", RIGHT)
def test_a_right_connector_loads_and_passes(connector):
    result = run(EXAMPLE, named(connector), "engine.prefix_cache=false", SHORT)
    assert result.violations == [] and result.counters[f"loads.{connector}"]
    assert [*filter(None, map(first_violation, scenarios(3, EXAMPLE, named(connector))))] == []


@pytest.mark.parametrize("connector", WRONG)
def test_a_wrong_connector_is_found(connector):
    found = filter(None, map(first_violation, scenarios(30, EXAMPLE, named(connector))))
    assert next(found).check in WRONG[connector]


def test_a_bug_that_needs_more_than_ten_layers_is_found():
    if release() < 35:
        pytest.skip("a hunt draws deep models from vLLM 0.35 on")
    drawn = list(scenarios(200, EXAMPLE, named("SortsLayerNames")))
    assert first_violation(next(each for each in drawn if not each.vllm.args)) is None
    assert next(filter(None, (first_violation(each) for each in drawn if each.vllm.args))).check == "content"


@pytest.mark.parametrize(
    "path", sorted(Path(__file__).with_name("passing").iterdir()), ids=lambda path: path.stem
)
def test_what_only_looks_like_a_bug_raises_no_alarm(path):
    if release() < 36:
        pytest.skip("earlier releases have bugs of their own here")
    assert run(path, "proxy.like=careful").violations == []


def test_a_connectors_error_on_a_kv_tensor_is_its_crash_with_its_stack(example, monkeypatch):
    save = example.save
    monkeypatch.setattr(example, "save", lambda self, block, slot: save(self, block + 1000, slot))
    (violation,) = run(EXAMPLE, SHORT).violations
    assert violation.check == "crash" and "IndexError at example.py" in violation.message
    assert any("start_load_kv" in line for line in violation.history)


@pytest.mark.parametrize(
    ("act", "words"),
    [
        (lambda: __import__("a_library_that_is_missing"), "ModuleNotFoundError"),
        (lambda: sys.exit(0), "sys.exit(0)"),
        (lambda: os._exit(0), "os._exit"),
    ],
)
def test_whatever_ends_a_connector_is_its_crash(example, monkeypatch, act, words):
    monkeypatch.setattr(example, "save", lambda *_: act())
    (violation,) = run(EXAMPLE, SHORT).violations
    assert violation.check == "crash" and words in violation.message


def test_a_connector_that_cannot_start_again_has_crashed(example, monkeypatch):
    register, lives = example.register_kv_caches, []

    def once(self, caches):
        assert not lives, "the segment exists"
        lives.append(register(self, caches))

    monkeypatch.setattr(example, "register_kv_caches", once)
    (violation,) = run(EXAMPLE, "workload.limit=2", "faults=[{kind: kill, request: 1}]").violations
    assert "died as it started again" in violation.message and "the segment exists" in violation.message


def test_an_error_in_a_reset_is_a_crash(example, monkeypatch):
    def fails(self):
        raise RuntimeError("a bug")

    monkeypatch.setattr(example, "reset_cache", fails)
    (violation,) = run(EXAMPLE, SHORT, "faults=[{kind: reset, when: queued, request: 0}]").violations
    assert violation.check == "crash" and "a bug" in violation.message


def test_a_connector_may_run_a_program_and_is_refused_if_it_forks(example, monkeypatch):
    save = example.save
    monkeypatch.setattr(example, "save", lambda *call: subprocess.run(["true"], timeout=60) and save(*call))
    assert run(EXAMPLE, "workload.limit=2").violations == []
    monkeypatch.setattr(example, "save", lambda *_: ProcessPoolExecutor(1, get_context("fork")).submit(int))
    with pytest.raises(RunError, match="no stand-in for"):
        run(EXAMPLE, "workload.limit=2")


def test_a_decode_worker_that_computes_what_it_was_handed_is_found(monkeypatch):
    def even_lengths_only(match, connector, request, computed):
        return (0, False) if request.num_tokens % 2 else match(connector, request, computed)

    wrap(
        monkeypatch,
        "distributed.kv_transfer.kv_connector.v1.nixl:NixlConnector",
        "get_num_new_matched_tokens",
        even_lengths_only,
    )
    violations = run("vllm-nixl", "faults=[]", SHORT).violations
    assert {(each.check, each.rule) for each in violations} >= {("reuse", "unexplained-recompute")}


def test_an_engine_that_calls_kvrigs_model_in_a_new_way_is_no_finding_and_no_bad_input(monkeypatch):
    run("vllm-nixl", "workload.limit=1")
    from cluster.subjects.vllm.model.tag_model import TagModel

    def compute_logits(self):
        pass

    compute_logits.__qualname__ = "TagModel.compute_logits"
    monkeypatch.setattr(TagModel, "compute_logits", compute_logits)
    with pytest.raises(RunError, match="does not fit"):
        run("vllm-nixl", "workload.limit=1")


def test_the_summary_has_the_engines_warnings_and_each_excuse_that_was_needed(tmp_path):
    requests = "workload={synthetic: {requests: 1, prompt_tokens: 12, output_tokens: 2}}"
    failing = [requests, "faults=[{kind: transfer_fail}]"]
    log = api.run("vllm-nixl", failing, out=tmp_path / "log").summary["engine_log"]
    assert any(line.startswith("ERROR") and "NIXL transfer failure" in line for line in log)
    late = [
        requests,
        "faults=[]",
        "cost.delays=[{message: submit, receiver: decode, ms: 5000}]",
        "transfer.lease_s=3",
    ]
    assert "late-message" in api.run("vllm-nixl", late, out=tmp_path / "late").summary["excused"]
