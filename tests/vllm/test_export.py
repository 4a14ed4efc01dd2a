"""`kvrig export`, which itself runs the test that it writes and sees it fail."""

import ast
import json
import re
import sys
from collections import Counter
from pathlib import Path

import pytest

from cluster import api
from cluster.config.file import load_config
from cluster.driver.experiment import prepare
from cluster.protocol.errors import InputError, RunError
from cluster.protocol.results import NEVER_RETURNS, Violation
from cluster.search import export
from cluster.search.enlarge import enlarge
from cluster.search.trial import Trial, with_inline_requests
from cluster.search.watchdog import OutOfTime
from cluster.subjects.export.source import paste_together
from tests.support.vllm import needs_vllm, release
from tests.vllm.test_findings import FINDINGS

HOSTILE = "'''\"\"\"\nraise SystemExit('run as code')  # ``` `"
NOT_EXPORTED = {
    "vllm-half-written-store",  # these two need the modelled worker
    "vllm-repeated-completion",
    "vllm-moriio-slow-read",  # vLLM stops on purpose
}


@needs_vllm
def test_a_finding_becomes_a_failing_test_at_real_sizes_and_a_measured_report(tmp_path):
    nixl = {"kv_connector": "NixlConnector", "kv_connector_extra_config": {"label": HOSTILE}}
    roles = {"prefill": nixl | {"kv_role": "kv_producer"}, "decode": nixl | {"kv_role": "kv_consumer"}}
    options = {"worker": "real", "kv_transfer_config": roles}
    test = api.export("vllm-window-hole", [f"vllm={json.dumps(options)}"], out=tmp_path)
    nodes = list(ast.walk(ast.parse(test.read_text())))
    imported = [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    imported += [name.name for node in nodes if isinstance(node, ast.Import) for name in node.names]
    packages = {name.partition(".")[0] for name in imported} - sys.stdlib_module_names
    assert packages == {"numpy", "psutil", "torch", "vllm"}
    assert any(isinstance(node, ast.Constant) and node.value == HOSTILE for node in nodes)
    report = (tmp_path / "report.md").read_text()
    assert "1 of 128 slots" in report and "**2 of 32**" in report
    assert re.search(
        r"On prefill-0, block \d+ is freed at .*scheduler.py:\d+` in `_connector_finished`", report
    )
    assert "\nraise SystemExit" not in report


TAKES_THE_PORT = """
def EngineCore(*arguments, real=EngineCore):
    import errno, socket, pytest
    with socket.socket() as other, pytest.raises(OSError, match=f"Errno {errno.EADDRINUSE}"):
        other.bind(("127.0.0.1", int(os.environ["VLLM_NIXL_SIDE_CHANNEL_PORT"])))
    return real(*arguments)
"""


@needs_vllm
def test_nixls_port_stays_reserved_while_an_exported_test_builds_its_engines(monkeypatch):
    run = export._failure_of
    monkeypatch.setattr(export, "_failure_of", lambda source, name: run(source + TAKES_THE_PORT, name))
    repro = prepare(load_config("vllm-window-hole", ["search.vary=[]"]))
    config, _ = export._on_real_code(with_inline_requests(repro))
    *_, failure = export._first_failing_test([config], "test_it.py")
    assert "the KV cache is corrupted" in failure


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
    monkeypatch.setattr(export, "enlarge", lambda config, still_fails: config)
    with pytest.raises(RunError, match=words):
        api.export(repro, out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


@needs_vllm
@pytest.mark.parametrize(
    ("repro", "overrides", "message"),
    [
        ("vllm-repeated-completion", ["faults=[]"], "the repro passes"),
        ("vllm-repeated-completion", [], "only with the modelled worker"),
        ("vllm-own-connector", [], "no real code to export"),
        ("vllm-window-hole", ["transfer.mode=push"], "only vLLM's pull connector"),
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


def test_no_two_parts_of_an_exported_test_define_the_same_name():
    folder = Path(export.__file__).parents[1] / "subjects/vllm/real/export/support"
    tree = ast.parse(paste_together("", "", sorted(folder.glob("[a-z]*.py"))))
    names = [node.name for node in tree.body if isinstance(node, ast.FunctionDef | ast.ClassDef)]
    for node in tree.body:
        if isinstance(node, ast.Import | ast.ImportFrom):
            names += [each.asname or each.name for each in node.names]
        elif isinstance(node, ast.Assign):
            names += [
                n.id for n in ast.walk(node) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)
            ]
    assert [name for name, count in Counter(names).items() if count > 1] == []


def test_a_repro_stops_growing_when_a_run_of_it_takes_too_long():
    def still_fails(config):
        if config.engine.blocks > 1000:
            raise OutOfTime
        return True

    grown = enlarge(load_config("zero-by-token-range"), still_fails)
    assert grown.engine.block_size == 16 and grown.engine.blocks <= 1000


@needs_vllm
@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in FINDINGS if name not in NOT_EXPORTED])
def test_every_finding_is_exported(tmp_path, name):
    if release() not in FINDINGS[name][1]:
        pytest.skip("this release does not have it")
    assert api.export(name, out=tmp_path).exists()


def test_kvrigs_own_engine_has_nothing_to_export(tmp_path):
    with pytest.raises(InputError, match="for vLLM and SGLang"):
        api.export("zero-by-token-range", out=tmp_path)
