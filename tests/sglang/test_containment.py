"""What SGLang does on an error stays inside its simulated worker, and kvrig's own errors are no findings."""

import os
import signal
import subprocess

import psutil
import pytest

from cluster.protocol.errors import RunError
from cluster.standins.errors import SimulatorError
from tests.support.sglang import SCHEDULER, needs_sglang, run, sglang_class

pytestmark = needs_sglang


@pytest.fixture
def bystander():
    """It lives until its input is closed, however slow the test is."""
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as process:
        yield process


@pytest.mark.parametrize(
    "end",
    [
        lambda pid: sglang_class("utils.process").kill_process_tree(pid),
        lambda pid: psutil.Process(pid).send_signal(signal.SIGQUIT),
        lambda pid: os.kill(pid, signal.SIGKILL),
    ],
)
def test_a_signal_ends_only_the_simulated_worker(monkeypatch, bystander, end):
    def run_batch(*_):
        try:
            raise ValueError("its own error")
        except ValueError:
            end(bystander.pid)

    monkeypatch.setattr(sglang_class(SCHEDULER), "run_batch", run_batch)
    violation = run().violations[0]
    assert violation.check == "crash" and "its own error" in violation.message
    assert bystander.poll() is None


def test_the_end_of_a_process_is_placed_at_sglangs_call(monkeypatch, bystander):
    kill = sglang_class("utils.process").kill_process_tree
    monkeypatch.setattr(sglang_class(SCHEDULER), "run_batch", lambda *_: kill(bystander.pid))
    assert "in kill_process_tree: it called os.kill" in run().violations[0].message


def test_an_error_in_the_adapter_is_no_finding(monkeypatch):
    sglang_class(SCHEDULER)
    monkeypatch.delattr("cluster.subjects.sglang.tag_model.TagModel.launch")
    with pytest.raises(RunError, match="This is no finding"):
        run()


def test_a_replaced_name_that_is_gone_is_reported(monkeypatch):
    monkeypatch.delattr(sglang_class("managers.req:Req"), "reset_for_retract")
    from cluster.subjects.sglang.listeners import install

    with pytest.raises(SimulatorError, match=r"kvrig replaces .*Req.reset_for_retract"):
        install()
