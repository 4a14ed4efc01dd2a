"""Imports vLLM once, and forks a server for each connection to its socket. A server ends with its connection.

Its arguments are the listening socket's descriptor, and whether an untested vLLM is allowed.
"""

import gc
import os
import select
import signal
import socket
import sys
import threading
import traceback
from multiprocessing.connection import Connection, wait

from cluster.protocol.errors import InputError, RunError
from cluster.routers.servers.job import Job
from cluster.subjects.vllm.installed import import_vllm


def main() -> None:
    try:
        import_vllm(sys.argv[2] == "True")
    except (InputError, RunError) as error:
        sys.exit(str(error))
    from cluster.routers.servers.serve import serve

    gc.freeze()  # or each server's collector would copy every page
    with socket.socket(fileno=int(sys.argv[1])) as listener:
        owner = _fork_for_each(listener)
    os.setsid()
    job: Job = owner.recv()
    with open(job.log, "ab") as log:
        for stream in sys.stdout, sys.stderr:
            os.dup2(log.fileno(), stream.fileno())
    owner.send(os.getpid())
    threading.Thread(target=_end_with, args=[owner], daemon=True).start()
    try:
        serve(job)
    except BaseException:
        traceback.print_exc()
    os.killpg(0, signal.SIGKILL)  # an orderly exit would bury the cause under Triton's report of leaks


def _fork_for_each(listener: socket.socket) -> Connection:
    """Returns only in a child. This process ends when its input closes."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
        with listener.accept()[0] as caller:
            if not os.fork():
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                return Connection(caller.detach())
    os._exit(0)


def _end_with(owner: Connection) -> None:
    wait([owner])
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    main()
