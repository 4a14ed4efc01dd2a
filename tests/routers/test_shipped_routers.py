"""The real routers, through the `kvrig` command. Each run starts four servers."""

import os
import signal
import subprocess
import time
from contextlib import suppress
from importlib.util import find_spec

import psutil
import pytest

from tests.support.command import KVRIG, kvrig, read_lines, read_summary
from tests.support.routers import EXAMPLE, VLLMS_OWN, needs_program, needs_servers

pytestmark = needs_servers

DROPS_HAND_OFF = {"hang-up-between-legs": ["leak/handoff-dropped"]}
FINDINGS = {
    "vllm-router": VLLMS_OWN | DROPS_HAND_OFF,
    "smg": {
        **{case: VLLMS_OWN[case] for case in ("two-prompts", "decode-repeated")},
        **DROPS_HAND_OFF,
        "token-ids": ["outcome/other-status"],
        "decode-reset": ["completion/lease-sent-again", "content/handoff-sent-again"],
    },
}


@pytest.fixture
def marked(tmp_path):
    """An environment for the command. No process that has it may be left."""
    yield os.environ | {
        "KVRIG_TEST_MARK": str(tmp_path),
        "SPT_NOENV": "1",
        "OPENAI_API_KEY": "not-to-be-saved",
    }
    deadline = time.monotonic() + 120
    while (left := list(processes_with(str(tmp_path)))) and time.monotonic() < deadline:
        time.sleep(0.1)
    assert left == []


def processes_with(mark):
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.environ().get("KVRIG_TEST_MARK") == mark:
                yield process


@pytest.mark.parametrize("router", [pytest.param(name, marks=needs_program(name)) for name in FINDINGS])
def test_a_real_router_has_its_findings_and_no_others(router, tmp_path, marked):
    done = kvrig("run", router, "--out", tmp_path, timeout=1500, env=marked)
    assert done.returncode == 1 and "Traceback" not in done.stderr, done.stdout + done.stderr
    assert list(processes_with(str(tmp_path))) == []
    summary, calls = read_summary(tmp_path), read_lines(tmp_path / "calls.jsonl")
    assert {case["name"]: case["findings"] for case in summary["cases"] if not case["ok"]} == FINDINGS[router]
    assert summary["complete"] and summary["warnings"] == []
    for violation in summary["violations"]:
        assert violation["at_fault"] == ("engine" if violation["case"] in VLLMS_OWN else "router")
        assert violation["check"] != "content" or "HTTP 200 and" in violation["message"]

    by_case = {call["case"]: call for call in reversed(calls)}
    assert "WRONG_KV" in by_case["two-prompts"]["reply"]
    assert [leg["status"] for leg in by_case["output-too-long"]["legs"]] == [200, 400]
    busy = {leg["worker"] for call in calls if call["case"] == "several-workers" for leg in call["legs"]}
    assert len(busy) == 4
    assert "not-to-be-saved" not in str([summary, calls])
    assert "hang-up-between-legs" in done.stdout and "curl" in (tmp_path / "report.html").read_text()


@pytest.mark.slow
@pytest.mark.skipif(not find_spec("dynamo"), reason="docs/routers.md says how to install Dynamo")
def test_dynamo_has_its_findings_and_no_others(tmp_path, marked):
    done = kvrig("run", "dynamo", "--out", tmp_path, timeout=1500, env=marked)
    assert done.returncode == 1, done.stdout + done.stderr
    found = {case["name"]: case["findings"] for case in read_summary(tmp_path)["cases"] if not case["ok"]}
    assert found == {"no-max-tokens": ["outcome/other-text"], "two-choices": VLLMS_OWN["two-choices"]}


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -signal.SIGKILL)])
def test_a_run_that_is_stopped_leaves_no_process(number, status, tmp_path, marked):
    with subprocess.Popen([*KVRIG, "run", EXAMPLE, "--out", tmp_path], env=marked) as command:
        while not (tmp_path / "logs/import.log").exists():
            assert command.poll() is None
            time.sleep(0.05)
        command.send_signal(number)
    assert command.returncode == status
