"""What is refused before anything starts, and how a command line is filled in. These need no vLLM."""

from pathlib import Path

import pytest

from cluster import api
from cluster.config.file import load_config
from cluster.protocol.errors import InputError, RunError
from cluster.protocol.router import RealRouter
from cluster.routers.command import command_line
from cluster.routers.isolation import in_namespace
from cluster.routers.selection import case_names
from tests.support.command import kvrig
from tests.support.routers import EXAMPLE


def test_a_missing_router_is_named_before_anything_starts(tmp_path):
    done = kvrig("run", EXAMPLE, '--set=router.command=[no-such-router, "{port}"]', "--out", tmp_path / "run")
    assert done.returncode == 2 and "`no-such-router` is not installed" in done.stderr
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ("router.command=[python, proxy.py]", "nothing tells the router where to listen"),
        ('router.command=[python, "{port}", "{prefil_url}"]', "unknown placeholder {prefil_url}"),
        ('router.register={path: /w, body: {at: "{uri}"}}', "router.register.body: .* unknown placeholder"),
        ("router.cases=[two-promts]", "did you mean `two-prompts`"),
        ("runtime=sim", "needs `subject: vllm`, `runtime: ray`"),
        ("model=tiny-hybrid", "use `tiny-dense`"),
        ("proxy.like=smg", "proxy: does not apply"),
        ("engine.blocks=24", "need at least 128"),
        ("vllm.kv_transfer_config.prefill.kv_connector=MooncakeConnector", "only NixlConnector"),
        ("faults=[{kind: transfer_fail}]", "faults.0.kind"),
        ("faults=[{kind: abort, when: loading}]", "faults.0.when"),
        ("faults=[{kind: abort, at_ms: 5}]", "faults.0.when"),
    ],
)
def test_what_would_not_be_honoured_is_refused(setting, cause, tmp_path):
    with pytest.raises(InputError, match=cause):
        api.run(EXAMPLE, [setting], out=tmp_path)


@pytest.mark.parametrize("command", [api.hunt, api.serve, api.sweep, api.calibrate])
def test_no_other_command_leaves_the_router_out_in_silence(command, tmp_path):
    with pytest.raises(InputError, match="only `kvrig run` tests a real router"):
        command(EXAMPLE, ["repeats=2"], out=tmp_path)


def test_a_file_in_the_command_is_found_beside_the_config():
    assert load_config(EXAMPLE).router.command[:2] == ("python", str(EXAMPLE.with_suffix(".py")))


@pytest.mark.parametrize(
    ("words", "line"),
    [
        (["--prefill", "{prefill_url}"], "--prefill http://127.0.0.1:1 --prefill http://127.0.0.1:2"),
        (["-v", "--prefill={prefill_port}"], "-v --prefill=1 --prefill=2"),
        (["--ports", "{prefill_ports}", "--to", "{decode_hosts}"], "--ports 1 2 --to 127.0.0.1"),
        (["{host}:{port}", 5, '{"a": 1}'], '127.0.0.1:9 5 {"a": 1}'),
    ],
)
def test_placeholders_are_filled_in_for_each_worker(words, line):
    filled = command_line(RealRouter(command=tuple(words)), 9, {"prefill": [1, 2], "decode": [3]}, Path())
    assert " ".join(filled) == line


def test_a_workload_or_a_fault_adds_a_case_and_healed_always_runs():
    assert case_names(load_config(EXAMPLE, ["router.cases=[plain]"])) == ["plain", "healed"]
    for own in "workload.synthetic.requests=3", "faults=[{kind: abort}]":
        assert case_names(load_config(EXAMPLE, [own]))[-2:] == ["workload", "healed"]


def test_where_no_namespace_can_be_made_the_run_is_refused(tmp_path, monkeypatch):
    (tmp_path / "unshare").write_text("#!/bin/sh\necho 'Operation not permitted' >&2; exit 1\n")
    (tmp_path / "unshare").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(RunError, match=r"Operation not permitted.*router\.isolate=false"):
        in_namespace(["true"])


def test_the_manual_has_every_case():
    manual = (EXAMPLE.parents[1] / "routers.md").read_text()
    assert [name for name in case_names(load_config(EXAMPLE)) if f"`{name}`" not in manual] == []
