"""Looking inside a repro on vLLM, and running scenarios side by side."""

import io
import re
import sys
from collections import Counter

from cluster.config.file import load_config
from cluster.protocol.results import Finding, Hunt, Violation
from cluster.runtime.debugger import debug, debuggable
from cluster.runtime.isolation.child import watch
from cluster.search.isolated import IsolatedTrial
from cluster.search.logs import record_logs
from tests.support.vllm import needs_vllm

pytestmark = needs_vllm
REPRO = "vllm-retry-released-handoff"


def test_pdb_stops_in_vllms_own_call(tmp_path, monkeypatch, capfd):
    monkeypatch.setattr(sys, "stdin", io.StringIO("p type(scheduler_output).__name__\n"))
    debug(debuggable(load_config(REPRO)), tmp_path)
    assert re.search(r"> .*/vllm/.*execute_model\(\)\n.*\n\(Pdb\) 'SchedulerOutput'", capfd.readouterr().out)


def test_a_repros_log_has_vllms_own_lines_by_worker():
    finding = Finding("id", 0, debuggable(load_config(REPRO)).config, Violation("content", ""), [])
    record_logs(Hunt(findings={"id": finding}, coverage=Counter(), refusals=Counter()))
    assert re.search(r"^\d+\.\d+ decode-0 DEBUG scheduler.py:\d+\] Finished recving", finding.log, re.M)
    assert finding.log.splitlines()[-1].startswith("kvrig: content: ")


def test_a_scenario_with_an_offload_tier_need_not_run_alone():
    config = debuggable(load_config("vllm-load-over-store")).config
    trials = [IsolatedTrial(config, None, alone=False) for _ in range(2)]
    while not all(each.has_ended() for each in trials):
        watch([each.child for each in trials])
    first, second = (each.result() for each in trials)
    assert first and first == second and first.coverage["stores.OffloadingConnector"]
