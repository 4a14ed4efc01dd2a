"""Each stand-in does what its real library does, when both are given the same calls."""

import json
import os
import socket
import subprocess
import sys
from importlib.machinery import PathFinder
from pathlib import Path

import pytest

HERE = Path(__file__).parent
PACKAGES = {"nixl": "nixl", "mooncake": "mooncake", "mooncake_store": "mooncake", "zeromq": "zmq"}

# The stand-in follows Mooncake over RDMA, which needs a key for the buffer. Over TCP, which runs here, these
# succeed.
ONLY_OVER_RDMA = {
    "a put from a buffer that is not registered": -800,
    "a get into a buffer that is not registered": -800,
}

pytestmark = pytest.mark.skipif(
    [name for _, name in socket.if_nameindex()] != ["lo"],
    reason="the real libraries bind every address, so they run only under `.ci/loopback-only`",
)


def seen(side, library):
    root = os.pathsep.join([str(HERE.parents[2]), *sys.path])
    command = [sys.executable, HERE / "sides.py", side, library]
    ran = subprocess.run(
        command, env=os.environ | {"PYTHONPATH": root}, capture_output=True, text=True, timeout=200
    )
    assert ran.returncode == 0, ran.stderr[-3000:]
    return json.loads(ran.stdout.rpartition("SEEN ")[2].splitlines()[0])


@pytest.mark.parametrize("library", PACKAGES)
def test_a_stand_in_does_what_its_library_does(library):
    if not PathFinder.find_spec(PACKAGES[library]):  # an earlier test may have put a stand-in in its place
        pytest.skip(f"{library} is not installed; `.ci/vllm-env` makes an environment with it")
    real = seen("real", library)
    assert len(real) > 5
    assert seen("stand-in", library) == {case: ONLY_OVER_RDMA.get(case, real[case]) for case in real}
