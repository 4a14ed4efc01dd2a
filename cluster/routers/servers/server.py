"""The suite's handle on each server. It passes what the engine says to the history."""

import asyncio
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import psutil
from msgspec import json

from cluster.protocol.errors import RunError
from cluster.protocol.ids import Role
from cluster.routers.client import is_ok
from cluster.routers.history import History
from cluster.routers.logs import last_words
from cluster.routers.notes import Holdings, Note, Order, Report
from cluster.routers.servers.job import Job
from cluster.standins.net.tcp import HOST

REFERENCE = "reference"
"""A `vllm serve` beside a router's own workers, which gives the answers of one server."""

_START_S = 600


class Server:
    def __init__(self, name: str, job: Job, actor: Any, history: History) -> None:
        self.name, self.role, self.log = name, job.role, Path(job.log)
        self.url = f"http://{HOST}:{job.port}"
        self.pid: int | None = None
        self._job, self._actor, self._history = job, actor, history
        self._engine: asyncio.StreamWriter | None = None
        self._holdings: list[Holdings] = []

    @property
    def is_up(self) -> bool:
        return self._engine is not None

    async def start(self) -> None:
        self.pid = await self._actor.start.remote(self._job)
        with suppress(TimeoutError):
            async with asyncio.timeout(_START_S):
                while psutil.pid_exists(self.pid):
                    if self.is_up and await is_ok(f"{self.url}/health"):
                        return
                    await asyncio.sleep(0.1)
        raise RunError(f"the server {self.name} did not start. {last_words(self.log)}")

    async def kill(self) -> None:
        await self._actor.kill.remote()
        await self._history.until(lambda: not self.is_up)

    def order(self, order: Order) -> None:
        if self._engine:
            self._engine.write(order.encoded())

    async def holdings(self, patience_s: float) -> Holdings | None:
        """None if the engine does not say. By then it has carried out every earlier order."""
        self._holdings.clear()
        self.order(Report())
        await self._history.until(lambda: self._holdings or not self.is_up, patience_s)
        return self._holdings[-1] if self._holdings else None

    async def hear(self, notes: asyncio.StreamReader, orders: asyncio.StreamWriter) -> None:
        self._engine = orders
        with closing(orders), suppress(ConnectionError):
            async for line in notes:
                if not line.endswith(b"\n"):  # it was killed while it wrote
                    break
                if isinstance(note := json.decode(line, type=Note), Holdings):
                    self._holdings.append(note)
                    self._history.changed()
                else:
                    self._history.note(self.name, note)
        self._engine = None
        self._history.worker_died(self.name)


class Fleet:
    def __init__(self, servers: list[Server], history: History, folder: Path) -> None:
        self.servers = {server.name: server for server in servers if server.name != REFERENCE}
        self.history, self.folder = history, folder
        # A prefill worker serves whole requests too, and its cache holds only what it computed.
        self.reference = next((each for each in servers if each.name == REFERENCE), self.of("prefill")[0])

    @property
    def speaks_http(self) -> bool:
        """A router's own workers do not, so no tap sees its legs."""
        return self.reference.name != REFERENCE

    def of(self, role: Role) -> list[Server]:
        return [server for server in self.servers.values() if server.role == role]
