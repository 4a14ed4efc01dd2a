"""The router's process: starts it, waits until it is ready, and ends it with all that it started."""

import asyncio
import os
import shlex
import signal
import subprocess
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from cluster.protocol.errors import RunError
from cluster.protocol.ids import Role
from cluster.protocol.router import RealRouter
from cluster.routers.client import is_ok, post
from cluster.routers.command import command_line, environment, registration, search_path
from cluster.routers.isolation import refuse_outside_listeners
from cluster.routers.logs import last_words
from cluster.routers.ports import unused_port
from cluster.standins.net.tcp import HOST
from cluster.subjects.vllm.connectors.servers import listens


class RouterProcess:
    def __init__(
        self, router: RealRouter, workers: Mapping[Role, Sequence[int]], folder: Path, log: Path
    ) -> None:
        """`workers` has the ports of each role."""
        self._router, self._workers, self._folder, self.log = router, workers, folder, log
        self._process: subprocess.Popen[bytes] | None = None
        self._port = 0

    @property
    def url(self) -> str:
        return f"http://{HOST}:{self._port}"

    @property
    def death(self) -> str | None:
        """How it ended, if it has."""
        if self._process is None or (status := self._process.poll()) is None:
            return None
        return f"ended by signal {-status}" if status < 0 else f"exited with status {status}"

    async def start(self) -> None:
        router, self._port = self._router, unused_port()
        command = command_line(router, self._port, self._workers, self._folder)
        usual = {"PATH": search_path(), "no_proxy": "*", "NO_PROXY": "*", "NO_COLOR": "1"}
        with self.log.open("a") as log:
            print(f"$ {shlex.join(command)}", file=log, flush=True)
            try:
                self._process = subprocess.Popen(
                    command,
                    env=os.environ | usual | environment(router, unused_port(), self._folder),
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                )
            except OSError as error:
                raise RunError(f"router.command: cannot run `{command[0]}`: {error.strerror}") from None
        await self._wait(f"listen on {self.url}", lambda: asyncio.to_thread(listens, self._port))
        self._check_sockets()
        await self._register()
        if router.ready:
            await self._wait(
                f"answer GET {router.ready} with 200", lambda: is_ok(f"{self.url}{router.ready}")
            )
        self._check_sockets()

    def stop(self) -> None:
        if self._process:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
            self._process = None

    def not_ready(self, what: str) -> RunError:
        patience = f"did not {what} within {self._router.patience_s:g} s (router.patience_s)"
        cause = f"{self.death} before it was ready" if self.death else patience
        return RunError(f"the router {cause}. {last_words(self.log)}")

    def _check_sockets(self) -> None:
        if self._process and not self._router.isolate:
            refuse_outside_listeners(self._process.pid)

    async def _register(self) -> None:
        if not (register := self._router.register):
            return
        for role, port in [(role, port) for role, ports in self._workers.items() for port in ports]:
            posting = post(self.url + register.path, registration(register.body, role, port))
            try:
                reply = await asyncio.wait_for(posting, self._router.patience_s)
            except TimeoutError:
                raise self.not_ready(f"answer POST {register.path}") from None
            if not 200 <= (reply.status or 0) < 300:
                cause = f"gave {reply.answer.error} to POST {register.path} (router.register)"
                raise RunError(f"the router {cause}. {last_words(self.log)}")

    async def _wait(self, what: str, is_done: Callable[[], Awaitable[bool]]) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(self._router.patience_s):
                while not self.death:
                    if await is_done():
                        return
                    await asyncio.sleep(0.05)
        raise self.not_ready(what)
