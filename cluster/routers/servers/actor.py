"""The Ray actor that owns one server. The server ends with it."""

import os
import signal
from contextlib import suppress
from multiprocessing.connection import Client, wait

from cluster.routers.servers.job import Job


class ServerActor:
    """Ray's threads make it unsafe to fork here, so the fork server does that."""

    def __init__(self, fork_server_socket: str) -> None:
        self._fork_server_socket = fork_server_socket

    def start(self, job: Job) -> int:
        """Returns the API server's pid."""
        self._link = Client(self._fork_server_socket)
        self._link.send(job)
        self._pid = int(self._link.recv())
        return self._pid

    def kill(self) -> None:
        """Returns when the API server and its engine are both gone, since both hold the link."""
        with suppress(ProcessLookupError):
            os.killpg(self._pid, signal.SIGKILL)
        wait([self._link])
        self._link.close()
