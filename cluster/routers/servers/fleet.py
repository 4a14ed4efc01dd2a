"""Starts Ray, the fork server and the servers, and ends them all."""

import asyncio
import os
import socket
import subprocess
import sys
import tempfile
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, closing
from pathlib import Path

import ray

from cluster.protocol.config import Config
from cluster.protocol.errors import RunError
from cluster.protocol.layout import Layout
from cluster.routers.command import environment, worker_line
from cluster.routers.history import History
from cluster.routers.logs import last_words
from cluster.routers.ports import unused_port
from cluster.routers.servers.actor import ServerActor
from cluster.routers.servers.job import Job
from cluster.routers.servers.server import REFERENCE, Fleet, Server
from cluster.routers.words import MODEL_NAME, write_model
from cluster.runtime.live.embedded import embedded_ray
from cluster.subjects.vllm.options import options_of
from cluster.transport.janitor import Janitor

_LONGEST_NOTE = 1 << 24


@asynccontextmanager
async def running_fleet(config: Config, layout: Layout, logs: Path) -> AsyncIterator[Fleet]:
    router = config.router
    assert router
    async with AsyncExitStack() as stack:
        folder = Path(tempfile.mkdtemp(prefix="kvrig-", dir="/tmp"))  # a socket's path must be short
        stack.enter_context(closing(Janitor(folder)))
        write_model(folder / MODEL_NAME, layout.max_context)
        fork_server = stack.enter_context(_fork_server(config, folder, logs / "import.log"))
        stack.callback(fork_server.kill)
        stack.enter_context(embedded_ray())
        history, servers = History(), []
        roles = config.workers.roles()
        if router.worker:
            roles[REFERENCE] = "prefill"
        for name, role in roles.items():
            port = unused_port()
            job = Job(
                config=config,
                layout=layout,
                role=role,
                port=port,
                side_channel_port=unused_port(),
                model=str(folder / MODEL_NAME),
                worker=() if name == REFERENCE else worker_line(router, role),
                env=environment(router, port, folder) if router.worker else {},
                notes_socket=str(folder / name),
                log=str(logs / f"{name}.log"),
            )
            actor = ray.remote(num_cpus=0)(ServerActor).remote(str(folder / "fork"))
            servers.append(server := Server(name, job, actor, history))
            listener = await asyncio.start_unix_server(server.hear, job.notes_socket, limit=_LONGEST_NOTE)
            stack.callback(listener.close)
        stack.push_async_callback(_kill_all, servers)
        try:
            await asyncio.gather(*(server.start() for server in servers))
        except ray.exceptions.RayTaskError:
            raise RunError(f"vLLM could not be imported. {last_words(logs / 'import.log')}") from None
        yield Fleet(servers, history, folder)


def _fork_server(config: Config, folder: Path, log_path: Path) -> subprocess.Popen[bytes]:
    """Its socket listens at once, so the actors start while it imports."""
    with socket.create_server(str(folder / "fork"), family=socket.AF_UNIX) as door, log_path.open("w") as log:
        arguments = str(door.fileno()), str(options_of(config).allow_untested)
        return subprocess.Popen(
            [sys.executable, "-P", "-m", "cluster.routers.servers.fork_server", *arguments],
            env={"VLLM_LOGGING_LEVEL": "INFO", **os.environ, "HOME": str(folder), "OMP_NUM_THREADS": "1"},
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            pass_fds=[door.fileno()],
            start_new_session=True,
        )


async def _kill_all(servers: list[Server]) -> None:
    await asyncio.gather(*(server.kill() for server in servers if server.pid), return_exceptions=True)
