"""For a run on Ray: ports on loopback, and a store's server that lasts as long as the run."""

import ctypes
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from cluster.protocol.errors import RunError
from cluster.standins.net.tcp import HOST

_START_S = 300
_PR_SET_PDEATHSIG = 1
_RESERVED: list[socket.socket] = []


def free_port() -> int:
    with socket.create_server((HOST, 0)) as probe:
        port: int = probe.getsockname()[1]
        return port


def reserve_port() -> int:
    """For a listener that a worker opens late, with `SO_REUSEADDR`. Until the process ends, no one who asks
    for any port gets this one. Gloo asks for a dozen while an engine is built."""
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind((HOST, 0))
    _RESERVED.append(holder)
    port: int = holder.getsockname()[1]
    return port


@contextmanager
def running(name: str, command: Sequence[str], port: int, environment: dict[str, str]) -> Iterator[None]:
    """Entered once the server listens on `port`. On Linux it ends with this process, however that ends."""
    prctl = ctypes.CDLL(None).prctl if sys.platform == "linux" else None
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        server = subprocess.Popen(
            command,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,  # Ctrl-C is the driver's to handle
            preexec_fn=prctl and (lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)),
        )
        try:
            deadline = time.monotonic() + _START_S
            while not listens(port):
                if server.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    raise RunError(f"{name} did not start: {log.read().strip()[-600:]}")
                time.sleep(0.1)
            yield
        finally:
            server.kill()
            server.wait()


def listens(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((HOST, port)) == 0
