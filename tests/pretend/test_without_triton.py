"""The GPU path on the pretend GPU, where torch stands in for the Triton kernels."""

import re
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
import torch

from cluster.model.gpu import why_no_gpu
from tests.gpu import check, speed
from tests.support.command import kvrig, read_summary
from tests.support.gpus import CHECKOUT, pretending
from tests.support.live import overrides

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the pretend GPU's memory is a memfd")

TOO_OLD = "The NVIDIA driver on your system is too old (found version 12020). Please update your GPU driver"
# kvrig itself, and those of its dependencies that the check must do without.
ABSENT = re.compile(r"kvrig|^(ray|jsonschema|nixl|pebble|plotly|starlette|uvicorn)", re.IGNORECASE)


@pytest.fixture
def bare_python(tmp_path):
    venv.create(tmp_path, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", vars={"base": tmp_path}))
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if not ABSENT.search(entry.name):
            (packages / entry.name).symlink_to(entry)
    return tmp_path / "bin/python"


def test_gpu_check_runs_every_gpu_test_and_ends_in_its_table_without_ray_or_an_install(bare_python):
    command = [bare_python, "-m", "tests.gpu.check", "--small"]
    done = subprocess.run(
        command, cwd=CHECKOUT, env=pretending(), capture_output=True, text=True, timeout=900
    )
    assert done.returncode == 0, done.stdout + done.stderr
    heading, _, table = done.stdout.rstrip().rpartition("\n\n")
    assert re.search(r"on pretend GPU .* no Triton: passed in \d+ s$", heading)
    verdicts = {cells[0]: cells[-1] for cells in (line[2:-2].split(" | ") for line in table.splitlines()[2:])}
    assert {name for name in verdicts if verdicts[name] == "skipped"} == {
        "tests/gpu/test_kernels.py",
        "Attention",
    }
    for part in "test_model", "test_waiting", "test_contract", "Copy by cuda", "Engine":
        assert any(part in name for name in verdicts), part


def test_a_slow_or_broken_benchmark_shows_in_the_table():
    def copies(sizes):
        yield speed.Measured("quick", "1", 0.75, "a peer", aim=0.7)
        yield speed.Measured("slow", "1", 0.65, "a peer", aim=0.7)
        raise RuntimeError("wrong | bytes\narrived")

    assert check.table(check.rows_of_benchmark(copies, speed.SMALL)).splitlines()[2:] == [
        "| quick | 1 | 0.75 of a peer | meets 0.7 |",
        "| slow | 1 | 0.65 of a peer | BELOW 0.7 |",
        "| Copies | RuntimeError: wrong \\| bytes arrived |  | FAILED |",
    ]


def test_the_demo_passes_on_two_gpus_over_cuda(tmp_path):
    settings = overrides("device=cuda", "dtype=bfloat16", "offload.blocks=64", "workload.passes=1")
    done = kvrig("run", "demo", *settings, "--out", tmp_path, env=pretending())
    assert done.returncode == 0, done.stdout + done.stderr
    summary = read_summary(tmp_path)
    assert {worker["device"] for worker in summary["workers"]} == {"cuda:0", "cuda:1"}
    assert summary["transports"] == {"decode-0 <- prefill-0": "cuda"}
    for fallback in "Triton kernels did not build", "Triton copy did not build":
        assert sum(fallback in notice for notice in summary["notices"]) == 2


@pytest.fixture
def old_driver(monkeypatch):
    def refuse():
        raise RuntimeError(TOO_OLD)

    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "init", refuse)


def test_a_driver_that_is_too_old_is_why_auto_chose_the_cpu(old_driver, monkeypatch):
    from cluster.config.file import load_config
    from cluster.model.describe import describe
    from cluster.runtime.live import embedded
    from cluster.runtime.live.placement import PlacementPlanner

    monkeypatch.setattr(embedded.ctypes, "CDLL", lambda name: None)
    config = load_config("demo")
    _, (notice,) = PlacementPlanner(config, describe(config).layout).plan([embedded.this_machine()])
    assert notice.startswith("device: auto chose the CPU") and notice.endswith(
        "too old (found version 12020)"
    )


def test_gpu_check_refuses_at_once_without_a_gpu(old_driver, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["check"])
    assert check.main() == 3 and why_no_gpu() in capsys.readouterr().err
