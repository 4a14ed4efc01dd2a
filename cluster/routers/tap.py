"""Stands before one server, at the address that the router is given. It records each leg, and stops it at a
gate, where a case can then let it pass, refuse it or reset it."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Literal

from aiohttp import ClientResponse, web

from cluster.protocol.ids import Role
from cluster.routers.client import BROKEN, http_request, object_in
from cluster.routers.history import Call, History, Leg
from cluster.routers.ports import unused_port
from cluster.routers.servers.server import Server
from cluster.standins.net.tcp import HOST

Verdict = Literal["pass", "reset"] | int
"""What happens to a leg at a gate. A number is the status with which it is refused."""

_OWN_HEADERS = ("host", "content-length", "transfer-encoding", "connection", "accept-encoding")
_GENERATING = ("/completions", "/generate")
_LARGEST_BODY = 1 << 26


@dataclass(eq=False)
class Gate:
    """Stops the first leg of a call that gets to its point."""

    role: Role
    point: Literal["request", "reply"]
    after_events: int = 1  # of a streamed reply, which pass first
    leg: Leg | None = None
    verdict: Verdict | None = None

    @property
    def is_holding(self) -> bool:
        return self.leg is not None and self.verdict is None


class _Stopped(Exception):
    def __init__(self, verdict: Verdict) -> None:
        self.verdict = verdict


class Tap:
    def __init__(self, server: Server, history: History, gates_of: Callable[[Call], Iterable[Gate]]) -> None:
        self.server, self._history, self._gates_of = server, history, gates_of
        self.port = unused_port()
        self._runner: web.AppRunner | None = None

    async def open(self) -> None:
        app = web.Application(client_max_size=_LARGEST_BODY)
        app.router.add_route("*", "/{path:.*}", self._handle)
        self._runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.01, access_log=None)
        await self._runner.setup()
        await web.TCPSite(self._runner, HOST, self.port, reuse_address=True).start()

    async def close(self) -> None:
        """The router then sees what it would of a dead server: connections are cut, and new ones refused."""
        runner, self._runner = self._runner, None
        if runner and runner.server:
            for site in runner.sites:
                await site.stop()
            for connection in runner.server.connections:
                if connection.transport:
                    connection.transport.abort()
            await runner.cleanup()

    async def _handle(self, request: web.Request) -> web.StreamResponse:
        data, server = await request.read(), self.server
        headers = {key: value for key, value in request.headers.items() if key.lower() not in _OWN_HEADERS}
        leg = Leg(server.name, server.role, request.path_qs, headers, object_in(data))
        call = self._history.call_of(leg.body) if request.path.endswith(_GENERATING) else None
        if call:
            call.legs.append(leg)
            self._history.changed()
        try:
            await self._pass_gates(call, leg, "request")
            leg.forwarded = True
            async with http_request(
                request.method, server.url + leg.path, data=data, headers=headers
            ) as upstream:
                return await self._relay(request, upstream, call, leg)
        except _Stopped as stop:
            if stop.verdict == "reset":
                leg.trouble = "reset"
                return _cut(request)
            leg.trouble = "refused"
            error = {"message": "kvrig refused this leg", "type": "InjectedFault", "code": stop.verdict}
            return web.json_response({"error": error}, status=int(stop.verdict))
        except BROKEN:
            return _cut(request)
        finally:
            leg.is_open = False
            self._history.changed()

    async def _relay(
        self, request: web.Request, upstream: ClientResponse, call: Call | None, leg: Leg
    ) -> web.StreamResponse:
        reply, kind = leg.reply, {"Content-Type": upstream.headers.get("Content-Type", "text/plain")}
        reply.begin(upstream)
        if not reply.streamed:
            reply.data, reply.complete = await upstream.read(), True
            await self._pass_gates(call, leg, "reply")
            leg.delivered = True
            return web.Response(status=upstream.status, headers=kind, body=reply.data)
        response, events = web.StreamResponse(status=upstream.status, headers=kind), 0
        await response.prepare(request)
        while event := await upstream.content.readuntil(b"\n\n"):
            reply.data += event
            leg.delivered = reply.complete = reply.has_done_mark  # a router need not read past that
            await response.write(event)
            await self._pass_gates(call, leg, "reply", events := events + 1)
        leg.delivered = reply.complete = True
        return response

    async def _pass_gates(self, call: Call | None, leg: Leg, point: str, events: int | None = None) -> None:
        for gate in self._gates_of(call) if call else ():
            is_here = (gate.role, gate.point) == (leg.role, point) and events in (None, gate.after_events)
            if is_here and gate.leg is None and gate.verdict is None:
                gate.leg = leg
                self._history.changed()
                await self._history.until(lambda: gate.verdict)  # noqa: B023 (it is awaited here)
                if gate.verdict and gate.verdict != "pass":
                    raise _Stopped(gate.verdict)


def _cut(request: web.Request) -> web.Response:
    if request.transport:
        request.transport.abort()
    return web.Response(status=502)  # which is never sent
