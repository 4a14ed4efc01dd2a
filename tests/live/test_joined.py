"""Runs on one shared Ray that they join by its address. It has two GPUs in name only."""

import importlib.util
import json
import re
import socket
import subprocess
import sys

import psutil
import pytest
import yaml

from cluster import api
from cluster.runtime.live.embedded import embedded_ray
from tests.support.command import kvrig, read_lines, read_summary
from tests.support.live import overrides

KILL_A_WORKER_IN_MID_RUN = """
import os, sys, psutil
from cluster import api

spared = [True]

def on_progress(ended, total):
    if ended and spared and spared.pop():
        ours = psutil.Process(os.getppid()).children(recursive=True)
        next(each for each in ours if each.name().startswith("ray::WorkerAct")).kill()

settings = ["device=cpu", "workload.passes=500"]
sys.exit(api.run("demo", settings, address=sys.argv[1], out=sys.argv[2], on_progress=on_progress).exit_status)
"""


@pytest.fixture(scope="module")
def address():
    with embedded_ray(gpus=2) as address:
        yield address


@pytest.fixture
def run(address, tmp_path):
    def run(*settings, status=0, device="cpu"):
        arguments = overrides(f"device={device}", "workload.passes=1", *settings)
        done = kvrig("run", "demo", *arguments, "--address", address, "--out", tmp_path)
        assert done.returncode == status, done.stdout + done.stderr
        return read_summary(tmp_path), done.stdout + done.stderr

    return run


def test_two_workers_get_different_gpus_and_are_gone_afterwards(run):
    summary, _ = run(device="auto")
    assert {re.search(r"\d+", worker["device"])[0] for worker in summary["workers"]} == {"0", "1"}
    assert not any(psutil.pid_exists(worker["pid"]) for worker in summary["workers"])


def test_too_few_gpus_in_the_cluster_are_named(run):
    _, output = run("workers={prefill: 1, decode: 2}", device="cuda", status=3)
    assert "3 GPUs needed, 2 free" in output


def test_zeroing_by_token_range_is_caught_with_its_block_and_load(run):
    summary, _ = run("bugs=[zero-by-token-range]", status=1)
    assert re.search(r"block \d+", message := summary["violations"][0]["message"])
    assert "zero" in message and "load" in message


@pytest.mark.parametrize("bug", ["zero-by-token-range", "free-on-abort-mid-load", "unconfirmed-lease"])
def test_a_repro_from_the_simulator_fails_on_real_tensors_too(address, tmp_path, bug):
    found = api.hunt("everything", [f"bugs=[{bug}]"], out=tmp_path / "hunt")
    faults = yaml.safe_load((found.folder / "repro.yaml").read_text()).get("faults", [])
    # A starved worker can sleep through the default 50 ms of a stall or a held load. Then nothing races.
    held = json.dumps([{**fault, "ms": 5000} for fault in faults])
    settings = overrides("runtime=ray", "device=cpu", f"faults={held}")
    done = kvrig(
        "run", found.folder / "repro.yaml", *settings, "--address", address, "--out", tmp_path / "run"
    )
    assert done.returncode == 1, done.stdout + done.stderr
    assert read_summary(tmp_path / "run")["violations"][0]["check"] == found.summary["violations"][0]["check"]


def test_a_corrupted_slot_is_caught(run):
    summary, _ = run("faults=[{kind: corrupt, request: 2}]", status=1)
    assert (summary["violations"][0]["check"], summary["violations"][0]["request"]) == ("content", 2)


def test_killed_workers_come_back_and_every_request_finishes(run, tmp_path):
    faults = "faults=[{kind: kill, when: loading, request: 2}, {kind: kill, when: prefill, request: 20}]"
    summary, output = run(faults, "offload.blocks=64")
    assert summary["faults"] == {"kill": 2} and "raylet" not in output
    assert {row["status"] for row in read_lines(tmp_path / "requests.jsonl")} == {"finished"}


@pytest.mark.parametrize(("transport", "mode"), [("tcp", "push"), ("nixl", "pull")])
def test_the_demo_passes_over(run, transport, mode):
    if transport == "nixl" and not importlib.util.find_spec("nixl"):
        pytest.skip("needs the nixl extra")
    summary, _ = run(f"transfer={{transport: {transport}, mode: {mode}}}")
    assert summary["transports"] == {"decode-0 <- prefill-0": transport}
    assert summary["transfers"]["bytes"] > 0


def test_a_worker_that_is_killed_from_outside_is_a_crash(address, tmp_path):
    done = subprocess.run([sys.executable, "-c", KILL_A_WORKER_IN_MID_RUN, address, tmp_path], timeout=300)
    assert done.returncode == 1
    (violation,) = read_summary(tmp_path)["violations"]
    assert violation["check"] == "crash" and "its process" in violation["message"]


def test_an_address_that_is_malformed_or_dead_is_refused_at_once(tmp_path):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        dead = kvrig(
            "run", "demo", "--address", "{}:{}".format(*unheard.getsockname()), "--out", tmp_path / "a"
        )
    assert dead.returncode == 3 and "no Ray cluster answers" in dead.stderr
    malformed = kvrig("run", "demo", "--address", "http://127.0.0.1:8265", "--out", tmp_path / "b")
    assert malformed.returncode == 2 and "HOST:PORT" in malformed.stderr
