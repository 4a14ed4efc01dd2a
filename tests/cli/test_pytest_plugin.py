"""The pytest plug-in, in a project of a user's."""

import os
import shutil
import subprocess
import sys

import pytest

from cluster.config.file import shipped_configs
from tests.support.hosts import CHECKOUT

UNRELATED = """
import sys

def test_it_has_its_own_cluster_and_nothing_of_kvrigs():
    import cluster
    assert cluster.MINE and "pytest_kvrig" in sys.modules and "msgspec" not in sys.modules
"""


@pytest.fixture
def run_pytest(tmp_path):
    environment = os.environ | {"PYTHONPATH": str(CHECKOUT)}
    command = [sys.executable, "-m", "pytest", "-v"]  # it finds the plug-in as installed
    return lambda: (
        subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True).stdout
    )


def test_a_repro_is_a_test_that_passes_only_if_its_run_does(tmp_path, run_pytest):
    (tmp_path / "pytest.ini").write_text("[pytest]\nkvrig_repros = repros/*.yaml\npythonpath = src")
    for folder in "repros", "src":
        (tmp_path / folder).mkdir()
    (tmp_path / "src/mine.py").write_text(
        "from cluster.plugin import Router\nclass Mine(Router): print('hi')"
    )
    shutil.copy(shipped_configs()["zero-by-token-range"], tmp_path / "repros/broken.yaml")
    (tmp_path / "repros/fixed.yaml").write_text(
        "{runtime: sim, model: tiny-dense, parts: ['mine:Mine'], workload: {synthetic: {requests: 2}}}"
    )
    (tmp_path / "repros/garbled.yaml").write_text("runtim: sim")
    (tmp_path / "other.yaml").write_text("not: a repro")
    output = run_pytest()
    assert "fixed.yaml::repro PASSED" in output and "2 failed, 1 passed" in output, output
    assert "nothing orders the two" in output and "garbled.yaml line 1" in output
    assert not (tmp_path / "runs").exists()


def test_another_projects_tests_are_left_alone(tmp_path, run_pytest):
    (tmp_path / "cluster.py").write_text("MINE = True")
    (tmp_path / "test_mine.py").write_text(UNRELATED)
    (tmp_path / "repro.yaml").write_text("not: kvrig's")
    assert "= 1 passed in" in run_pytest()
