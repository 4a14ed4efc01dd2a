"""HTTP clients (requests and httpx) that hand their bytes to a server on a simulated port."""

import io
import sys
from collections.abc import Iterable
from functools import cache
from http.client import HTTPException, HTTPResponse
from importlib.util import find_spec
from types import SimpleNamespace
from typing import Any
from urllib.parse import urlsplit

from cluster.standins.host import socket_fault
from cluster.standins.net.loops import running_loop
from cluster.standins.net.tcp import Connection, Ports, Socket
from cluster.standins.patching import simulate
from cluster.standins.world import this_thread, wait_until


def _send(method: str, url: str, headers: Iterable[tuple[str, str]], body: bytes) -> Connection | None:
    """None if nothing listens there, or the connection breaks."""
    parts = urlsplit(url)
    sock = this_thread().process.world.shared(Ports).bound.get(parts.port or 80)
    if not isinstance(sock, Socket) or sock.listener is None:
        return None
    fault = socket_fault(this_thread().process, f"HTTP {method}")
    if fault and fault.kind == "disconnect":
        return None
    fields = {name.lower(): value for name, value in headers}
    fields |= {"host": parts.netloc, "connection": "close", "content-length": str(len(body))}
    target = (parts.path or "/") + (f"?{parts.query}" if parts.query else "")
    lines = [f"{method} {target} HTTP/1.1", *(f"{name}: {value}" for name, value in fields.items()), "", ""]
    return sock.listener.request("\r\n".join(lines).encode() + body, fault and fault.wait)


def _reply(connection: Connection) -> tuple[HTTPResponse, bytes] | None:
    """None if the server died before it had answered."""
    stream: Any = SimpleNamespace(makefile=lambda _: io.BytesIO(connection.reply))
    response = HTTPResponse(stream)
    try:
        response.begin()
        return response, response.read()
    except HTTPException:
        return None


def send_with_requests(adapter: Any, request: Any, timeout: Any = None, **_: object) -> Any:
    requests, urllib3 = sys.modules["requests"], sys.modules["urllib3"]
    body = request.body.encode() if isinstance(request.body, str) else request.body or b""
    connection = _send(request.method, request.url, request.headers.items(), body)
    if connection is None:
        raise requests.ConnectionError(f"Connection refused: {request.url}", request=request)
    if not wait_until(connection.is_closing, timeout[1] if isinstance(timeout, tuple) else timeout):
        raise requests.ReadTimeout(f"Read timed out: {request.url}", request=request)
    if not (reply := _reply(connection)):
        raise requests.ConnectionError(f"Connection aborted: {request.url}", request=request)
    head, content = reply
    raw = urllib3.HTTPResponse(
        io.BytesIO(content), head.getheaders(), head.status, reason=head.reason, preload_content=False
    )
    return adapter.build_response(request, raw)


def _httpx_of(request: Any) -> Any:
    """httpx goes by two names."""
    return sys.modules[type(request).__module__.partition(".")[0]]


def _send_httpx(request: Any, body: bytes) -> Connection:
    connection = _send(request.method, str(request.url), request.headers.items(), body)
    if connection is None:
        raise _httpx_of(request).ConnectError("Connection refused", request=request)
    return connection


def _httpx_response(request: Any, connection: Connection) -> Any:
    httpx = _httpx_of(request)
    if not connection.is_closing():
        raise httpx.ReadTimeout("timed out", request=request)
    if not (reply := _reply(connection)):
        raise httpx.RemoteProtocolError("Server disconnected", request=request)
    return httpx.Response(reply[0].status, headers=reply[0].getheaders(), content=reply[1])


def send_with_httpx(_: object, request: Any) -> Any:
    connection = _send_httpx(request, request.read())
    wait_until(connection.is_closing, request.extensions["timeout"]["read"])
    return _httpx_response(request, connection)


async def send_with_async_httpx(_: object, request: Any) -> Any:
    connection = _send_httpx(request, await request.aread())
    await running_loop().when(
        connection.is_closing, lambda: None, timeout_s=request.extensions["timeout"]["read"]
    )
    return _httpx_response(request, connection)


def no_connection_pool(transport: Any, *_: object, **__: object) -> None:
    """A real one loads the system's certificates, which takes longer than most scenarios."""
    transport._pool = _NoPool()


class _NoPool:
    def close(self, *_: object) -> None:
        pass

    async def aclose(self, *_: object) -> None:
        pass

    __enter__ = __exit__ = close
    __aenter__ = __aexit__ = aclose


@cache
def install_http() -> None:
    standins: dict[str, Any] = {}
    if find_spec("requests"):
        standins["requests.adapters:HTTPAdapter.send"] = send_with_requests
    for httpx in filter(find_spec, ("httpx", "httpx2")):
        standins[f"{httpx}:HTTPTransport.__init__"] = no_connection_pool
        standins[f"{httpx}:HTTPTransport.handle_request"] = send_with_httpx
        standins[f"{httpx}:AsyncHTTPTransport.__init__"] = no_connection_pool
        standins[f"{httpx}:AsyncHTTPTransport.handle_async_request"] = send_with_async_httpx
    simulate(standins)
