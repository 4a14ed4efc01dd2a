"""`kvrig export`, which itself runs the test that it writes and sees it fail."""

import ast
import json
import re
import sys
from functools import partial

import pytest

from cluster import api
from cluster.config.file import load_config
from cluster.driver.experiment import prepare
from cluster.protocol.errors import InputError, RunError
from cluster.protocol.results import NEVER_RETURNS, Violation
from cluster.search import export
from cluster.search.enlarge import with_long_prompts
from cluster.search.trial import Trial, run_scenario, with_inline_requests
from cluster.search.watchdog import OutOfTime
from cluster.subjects.registry import subject_for
from tests.support.patches import PATCHES, patched_tree
from tests.support.vllm import REPROS, needs_vllm, release
from tests.vllm.test_shipped import CONNECTORS, prepared

HOSTILE = "'''\"\"\"\nraise SystemExit('run as code')  # ``` `"
NOT_EXPORTED = {
    "vllm-half-written-store",  # these two break vLLM's contract
    "vllm-repeated-completion",
    "vllm-moriio-slow-read",  # in these two vLLM stops on purpose
    "vllm-mooncake-layerwise-failure",
}


@needs_vllm
def test_a_finding_becomes_a_failing_test_at_real_sizes_and_a_measured_report(tmp_path):
    nixl = {
        "kv_connector": "NixlConnector",
        "kv_connector_extra_config": {"password": "hunter2", "x": HOSTILE},
    }
    roles = {"prefill": nixl | {"kv_role": "kv_producer"}, "decode": nixl | {"kv_role": "kv_consumer"}}
    options = {"kv_transfer_config": roles}
    test = api.export("vllm-window-hole", [f"vllm={json.dumps(options)}"], out=tmp_path)
    nodes = list(ast.walk(ast.parse(test.read_text())))
    imported = [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    imported += [name.name for node in nodes if isinstance(node, ast.Import) for name in node.names]
    packages = {name.partition(".")[0] for name in imported} - sys.stdlib_module_names
    assert packages == {"numpy", "torch", "vllm", "zmq"}
    report = (tmp_path / "report.md").read_text()
    assert re.search(r"1 of \d{3} slots", report) and re.search(r"\*\*(1 of 64|2 of 32)\*\*", report)
    assert "- `a model with sliding-window layers`\n\n## Harm" in report
    assert "harm: request 0 has read wrong KV" in report and "'req0-00000000'" in test.read_text()
    assert re.search(r"prefill-0, request 0: `request_finished` runs `nixl/\w+.py:\d.*returns `.True", report)
    assert re.search(
        r"On prefill-0, block \d+ is freed at .*scheduler.py:\d+` in `_connector_finished`", report
    )
    (short,) = tmp_path.glob("*_scheduler.py")
    assert short.name in report and "the null block is read" in short.read_text()
    written = "".join(each.read_text() for each in tmp_path.iterdir())
    assert [text for text in ("hunter2", "run as code") if text in written] == []


@needs_vllm
@pytest.mark.parametrize(
    ("repro", "failure", "words"),
    [
        ("vllm-window-hole", "", "passes"),
        ("vllm-window-hole", "TypeError: moved", "fails in another way"),
        ("vllm-reset-with-experts", "AssertionError, but in another place", "fails in another way"),
    ],
)
def test_a_test_that_does_not_show_the_finding_is_not_written(tmp_path, monkeypatch, repro, failure, words):
    monkeypatch.setattr(export, "_failure_of", lambda source, name: failure)
    monkeypatch.setattr(export, "_at_real_sizes", lambda config: ([config], None))
    with pytest.raises(RunError, match=words):
        api.export(repro, out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


@needs_vllm
@pytest.mark.parametrize(
    ("repro", "overrides", "message"),
    [
        ("vllm-repeated-completion", ["faults=[]"], "the repro passes"),
        ("vllm-repeated-completion", [], "breaks vLLM's contract"),
        ("vllm-own-connector", ["faults=[{kind: corrupt, when: decode}]"], "no real code to export"),
        ("vllm-window-hole", ["transfer.mode=push"], "name NixlPushConnector"),
    ],
)
def test_what_real_code_does_not_show_is_refused(tmp_path, repro, overrides, message):
    with pytest.raises(InputError, match=message):
        api.export(repro, overrides, out=tmp_path)


@needs_vllm
def test_a_call_that_never_returns_is_refused(tmp_path, monkeypatch):
    stuck = Trial(violation=Violation("progress", "", rule=NEVER_RETURNS), finding="progress/never-returns")
    monkeypatch.setattr(export, "try_scenario", lambda config: stuck)
    with pytest.raises(InputError, match="never returns"):
        api.export("vllm-window-hole", out=tmp_path)


@needs_vllm
def test_a_folder_with_files_in_it_is_left_alone(tmp_path):
    (tmp_path / "report.md").write_text("mine")
    with pytest.raises(InputError, match="not an empty folder"):
        api.export("vllm-window-hole", out=tmp_path)


def written_test(name, *overrides):
    """Without growing the repro, and so in seconds."""
    config = with_inline_requests(prepare(load_config(name, ["search.vary=[]", *overrides])))
    violation = next(iter(run_scenario(config).violations), Violation("content", ""))
    return subject_for(config).exporter.export(config, violation, partial(run_scenario, config))


@needs_vllm
def test_text_that_the_test_needs_stays_text():
    connector = {
        "kv_connector": "NixlConnector",
        "kv_role": "kv_both",
        "kv_connector_extra_config": {"x": HOSTILE},
    }
    roles = json.dumps({"prefill": connector, "decode": connector})
    test = written_test("vllm-window-hole", f"vllm.kv_transfer_config={roles}")
    assert any(getattr(node, "value", None) == HOSTILE for node in ast.walk(ast.parse(test.source)))
    assert not any("\n" in line for line in test.needs)


@needs_vllm
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[] if name in ("vllm-multi", "vllm-mooncake-pull") else pytest.mark.slow)
        for name in CONNECTORS
        if name != "vllm-own-connector"
    ],
)
def test_the_test_of_a_passing_run_passes_on_each_connector(name):
    prepared(name)
    test = written_test(name, "workload.limit=10")
    copies_beside_the_steps = name != "vllm-example"
    assert ("finish_copy" in test.source.partition("run_to_end(")[0]) == copies_beside_the_steps
    assert export._failure_of(test.source, "test_it.py") == ""


@needs_vllm
@pytest.mark.parametrize(
    ("patch", "repro"),
    [
        ("vllm-two-prompts", "vllm-two-prompts"),
        pytest.param("vllm-choices-share-lease", "vllm-choices-share-lease", marks=pytest.mark.slow),
        pytest.param("vllm-choices-share-lease", "vllm-choice-keeps-lease", marks=pytest.mark.slow),
    ],
)
def test_the_test_of_a_bug_in_the_api_server_passes_once_that_is_fixed(tmp_path, monkeypatch, patch, repro):
    if release() != 36:
        pytest.skip("the patches are for 0.36")
    test = written_test(repro)
    assert test.fails_with in export._failure_of(test.source, "test_it.py")
    monkeypatch.syspath_prepend(patched_tree(PATCHES[patch].engine, [PATCHES[patch]], tmp_path))
    assert export._failure_of(test.source, "test_it.py") == ""


def test_a_repro_stops_growing_when_a_run_of_it_takes_too_long():
    def still_fails(config):
        if longest(config) > 512:
            raise OutOfTime
        return True

    def longest(config):
        return max(len(request.prompt_token_ids) for request in config.workload.requests)

    repro = load_config("zero-by-token-range")
    grown = with_long_prompts(repro, still_fails)
    assert grown != repro and longest(grown) == longest(repro)
    assert longest(with_long_prompts(repro, lambda config: True)) == longest(repro) + 512


@needs_vllm
@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in REPROS if name not in NOT_EXPORTED])
def test_every_finding_is_exported(tmp_path, name):
    if f"0.{release()}" not in REPROS[name].releases:
        pytest.skip("this release does not have it")
    assert api.export(name, out=tmp_path).exists()


def test_kvrigs_own_engine_has_nothing_to_export(tmp_path):
    with pytest.raises(InputError, match="for vLLM and SGLang"):
        api.export("zero-by-token-range", out=tmp_path)


@needs_vllm
@pytest.mark.slow
@pytest.mark.parametrize(
    "arguments",
    [
        "{prefill: {pipeline_parallel_size: 2, data_parallel_size: 2}, all: {enable_expert_parallel: true, "
        "speculative_config: {method: mtp, num_speculative_tokens: 2}}}",
        "{all: {tensor_parallel_size: 2, decode_context_parallel_size: 2}}",
    ],
)
def test_the_test_of_a_passing_run_passes_under_each_kind_of_parallelism(arguments):
    if release() < 36:
        pytest.skip("these need vLLM 0.36")
    plain = ("model=tiny-mla", "groups=null", "vllm.mixed_precision=false", "workload.limit=3")
    test = written_test("vllm-mooncake", *plain, f"vllm.args={arguments}")
    assert "finish_copy" in test.source.partition("run_to_end(")[0]
    assert export._failure_of(test.source, "test_it.py") == ""
