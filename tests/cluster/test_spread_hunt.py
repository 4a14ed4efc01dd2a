"""`kvrig hunt --address` on two Ray nodes, on hosts that are closed network namespaces.

The tests share them and run in order: the last kills a node.
"""

import re
import secrets
from contextlib import closing

import pytest

from tests.support.command import KVRIG, read_summary
from tests.support.hosts import Hosts, skip_unless_hosts_can_be_built
from tests.support.live import PATIENCE_S, wait_for

HEAD, WORKER = "192.0.2.9", "192.0.2.10"
RAY = ["ray", "start", "--num-cpus=1", "--object-store-memory=80000000"]
# Only the head has these. On a node, the test can hold the import, and hold the scenario of a given number.
# That code has a module of its own, since the lines that run in `mine` guide the hunt.
HOLDS = """
import os, sys, time
from functools import cache
from pathlib import Path

IS_ON_A_NODE = "RAY_JOB_ID" in os.environ
while IS_ON_A_NODE and os.path.exists("/tmp/hold-import"):
    time.sleep(0.05)

@cache
def scenario_begins():
    if IS_ON_A_NODE:
        with open("/tmp/scenarios", "a") as file:
            file.write(".")
        while os.path.exists(f"/tmp/hold-{Path('/tmp/scenarios').stat().st_size}"):
            sys.audit("builtins.breakpoint")  # so that waiting here is no hang
            time.sleep(0.05)
"""
MINE = """
import holds
from cluster.plugin import Policy
from cluster.protocol.subject import SearchSpace

SearchSpace.shrink_trials = 10  # shrinking is not spread, and would be most of the test's time

class Mine(Policy):
    def chunk_tokens(self, seq, most):
        import my_limits

        holds.scenario_begins()
        if seq.request.max_tokens == my_limits.UNLUCKY:
            raise KeyError("mine")
        return super().chunk_tokens(seq, most)
"""
SETTINGS = [
    "--set=parts=['mine:Mine']",
    "--set=bugs=[zero-by-token-range]",
    "--scenarios=130",
    "--keep-going",
]
SAME = ("ok", "scenarios", "cut", "findings", "violations", "coverage", "refusals")


@pytest.fixture(scope="module")
def hosts(tmp_path_factory):
    skip_unless_hosts_can_be_built()
    with closing(Hosts(tmp_path_factory.mktemp("hosts"))) as hosts:
        hosts.up("head", "worker")
        hosts.path("head", "/tmp/code").mkdir()
        hosts.path("head", "/tmp/code/mine.py").write_text(MINE)
        hosts.path("head", "/tmp/code/holds.py").write_text(HOLDS)
        hosts.path("head", "/tmp/code/my_limits.py").write_text("UNLUCKY = 3")
        token = secrets.token_hex(32)
        for host in "head", "worker":
            hosts.path(host, "/run/home/.ray").mkdir()
            hosts.path(host, "/run/home/.ray/auth_token").write_text(token)
        hosts.run("head", *RAY, "--head", f"--node-ip-address={HEAD}", "--include-dashboard=false")
        hosts.run("worker", *RAY, f"--address={HEAD}:6379", f"--node-ip-address={WORKER}")
        yield hosts


def start(hosts, name, *options):
    """The head's node joins in only when the test lets it, so the worker surely gets scenarios."""
    hosts.path("head", "/tmp/hold-import").touch()
    for host in "head", "worker":
        hosts.path(host, "/tmp/scenarios").write_text("")
    hunt = [*KVRIG, "hunt", "everything", *SETTINGS, f"--out=/tmp/{name}", *options]
    return hosts.start("head", "env", "PYTHONPATH=/tmp/code", *hunt)


def finished(hosts, hunt, name):
    output, _ = hunt.communicate(timeout=PATIENCE_S)
    assert hunt.returncode == 1, output
    folder = hosts.path("head", f"/tmp/{name}")
    summary = read_summary(folder)
    repros = {each["repro"]: (folder / each["repro"]).read_text() for each in summary["findings"]}
    return {key: summary[key] for key in SAME} | repros, "\n".join(summary["notices"])


def begun_on_worker(hosts, hunt, count):
    scenarios = hosts.path("worker", "/tmp/scenarios")
    wait_for(lambda: scenarios.stat().st_size >= count or hunt.poll() is not None, "the worker's scenarios")


@pytest.fixture(scope="module")
def on_one_machine(hosts):
    result, _ = finished(hosts, start(hosts, "one", "--jobs=1"), "one")
    checks = {each["id"].partition("/")[0] for each in result["findings"]}
    assert checks >= {"crash", "race"} and result["coverage"]["phase.lines"]
    return result


def test_two_nodes_give_the_result_of_one_machine(hosts, on_one_machine):
    hunt = start(hosts, "two", f"--address={HEAD}:6379")
    begun_on_worker(hosts, hunt, 1)
    hosts.path("head", "/tmp/hold-import").unlink()
    result, notices = finished(hosts, hunt, "two")
    assert result == on_one_machine
    assert f"on {WORKER}" in notices and "lost" not in notices
    for host in "head", "worker":
        wait_for(lambda host=host: not list(hosts.path(host, "/tmp").glob("kvrig*")), "its folders to go")


def test_a_node_that_is_killed_in_mid_scenario_loses_no_result(hosts, on_one_machine):
    hosts.path("worker", "/tmp/hold-10").touch()
    hunt = start(hosts, "killed", f"--address={HEAD}:6379")
    begun_on_worker(hosts, hunt, 10)
    hosts.do("kill", "worker")
    hosts.path("head", "/tmp/hold-import").unlink()
    result, notices = finished(hosts, hunt, "killed")
    assert result == on_one_machine
    assert f"on {HEAD}" in notices and f"on {WORKER}" in notices
    assert re.search(rf"lost its process on node {WORKER} .* its [12] unfinished", notices)
