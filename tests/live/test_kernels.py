"""A checkpoint that suits the C kernels, on real workers."""

import os
import shutil
import sys

import pytest

from tests.support.checkpoints import write_checkpoint
from tests.support.command import kvrig, read_summary
from tests.support.inputs import write

CONFIG = """
model: ./model
device: cpu
workload: {synthetic: {requests: 8, prompt_tokens: [20, 70], output_tokens: 6, prefix_tokens: 32}}
faults: [{kind: transfer_fail, request: 1}, {kind: abort, when: loading, request: 2}]
"""


@pytest.mark.skipif(
    not shutil.which("cc") or sys.platform != "linux", reason="needs a C compiler with OpenMP"
)
@pytest.mark.parametrize(("compiler", "without"), [("cc", []), ("false", ["decode-0", "prefill-0"])])
def test_the_checks_hold_either_way_and_a_worker_without_kernels_is_named(tmp_path, compiler, without):
    write_checkpoint(tmp_path / "model", head_dim=32)
    config = write(tmp_path, "config.yaml", CONFIG)
    done = kvrig("run", config, "--out", tmp_path / "run", env=os.environ | {"CC": compiler})
    assert done.returncode == 0, done.stdout + done.stderr
    notices = [notice for notice in read_summary(tmp_path / "run")["notices"] if "kernels" in notice]
    assert sorted(notice.split(":")[0] for notice in notices) == without
