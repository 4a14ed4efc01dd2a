"""`kvrig run --pdb`, and the log beside a repro, on the built-in engine."""

import logging
import os
import re
import subprocess
import sys

import pytest

from cluster import api
from cluster.plugin import Policy, Router
from tests.support.command import read_summary

SMALL = ["runtime=sim", "faults=[]", "workload={synthetic: {requests: 2}}"]
IMPATIENT = (
    "from cluster.runtime import fatal; fatal.STUCK_S = 0.3; from cluster.cli.main import main; main()"
)


class Raises(Policy):
    def chunk_tokens(self, seq, most):
        clue = "in " + "policy"
        raise KeyError(clue[:1])


class RouterRaises(Router):
    def choose(self, prompt, up):
        clue = "in " + "router"
        raise KeyError(clue[:1])


class Spins(Policy):
    def chunk_tokens(self, seq, most):
        clue = "in " + "loop"
        while clue:
            pass


class TalksAndDies(Policy):
    def chunk_tokens(self, seq, most):
        logging.getLogger("mine").debug("about to %s", "die")
        print("last words")
        os._exit(0)


def with_part(part):
    return [*SMALL, f"parts=['{__name__}:{part.__name__}']"]


def debugged(folder, config, settings, typed):
    arguments = ["run", config, *[f"--set={each}" for each in settings], "--pdb", "--out", folder]
    command = [sys.executable, "-c", IMPATIENT, *arguments]
    return subprocess.run(command, input=typed, capture_output=True, text=True, timeout=120)


@pytest.mark.parametrize(("part", "clue"), [(Raises, "policy"), (RouterRaises, "router"), (Spins, "loop")])
def test_it_stops_in_the_frame_that_raised_or_hangs(tmp_path, part, clue):
    done = debugged(tmp_path, "demo", with_part(part), "p clue\nquit\n")
    assert done.returncode == 1 and f"(Pdb) 'in {clue}'" in done.stdout, done.stdout + done.stderr


def test_a_race_stops_in_the_call_that_starts_the_second_operation_and_can_step(tmp_path):
    done = debugged(tmp_path, "zero-by-token-range", [], "p f'load {copy.transfer}'\nnext\ncontinue\n")
    load = re.search(r"\(Pdb\) '(.*)'", done.stdout)[1]
    assert (
        done.returncode == 1 and f"is written by {load}" in read_summary(tmp_path)["violations"][0]["message"]
    )
    assert "-> self._out.want_tick()" in done.stdout and done.stdout.count("--pdb:") == 1


def test_a_wrong_read_stops_where_its_step_was_planned(tmp_path):
    done = debugged(tmp_path, "unconfirmed-lease", [], "")
    assert done.returncode == 1 and re.search(r"> .*scheduler.py\(\d+\)_issue", done.stdout)


def test_a_leak_stops_at_the_end_with_the_engines_at_hand(tmp_path):
    leak = next(bug["config"] for bug in api.bugs() if bug["check"] == "leak")
    done = debugged(tmp_path, leak, [], "p any(any(node.holdings().values()) for node in nodes.values())\n")
    assert done.returncode == 1 and "(Pdb) True" in done.stdout


def test_a_pass_does_not_stop_and_a_live_run_is_refused(tmp_path):
    passed = debugged(tmp_path / "passed", "demo", SMALL, "")
    assert passed.returncode == 0 and "pdb" not in passed.stdout.lower().replace(str(tmp_path), "")
    live = debugged(tmp_path / "live", "demo", [], "")
    assert live.returncode == 2 and "runtime=sim" in live.stderr


def test_a_repros_log_has_what_was_logged_and_printed_before_the_process_died(tmp_path):
    (finding,) = api.hunt("demo", with_part(TalksAndDies), out=tmp_path).summary["findings"]
    logged, printed, verdict = (tmp_path / finding["log"]).read_text().splitlines()
    assert re.fullmatch(r"DEBUG test_pdb.py:\d+\] about to die", logged) and printed == "last words"
    assert finding["log"] == "repro.log" and verdict.startswith("kvrig: crash: ")
