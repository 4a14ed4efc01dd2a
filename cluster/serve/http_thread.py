"""Runs the HTTP server on a thread of its own, since the driver and the signals need the main one."""

import asyncio
import os
import socket
import threading
from collections.abc import Callable
from typing import TypeVarTuple

import uvicorn
from starlette.types import ASGIApp

from cluster.protocol.errors import InputError

Arguments = TypeVarTuple("Arguments")

_KEEP_ALIVE_S = 600  # longer than clients keep an idle connection, so that none sends into a closing one
_LAST_READS_S = 5


class HttpThread:
    """Raises `InputError` if the port cannot be had."""

    def __init__(self, app: ASGIApp, host: str, port: int) -> None:
        self._socket = _bind(host, port)
        self.host, port = self._socket.getsockname()[:2]
        self.url = f"http://[{self.host}]:{port}" if ":" in self.host else f"http://{self.host}:{port}"
        self._server = uvicorn.Server(
            uvicorn.Config(
                app,
                lifespan="on",
                ws="none",
                log_config=None,
                access_log=False,
                timeout_keep_alive=_KEEP_ALIVE_S,
            )
        )
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._serve, name="http", daemon=True)
        self._thread.start()

    def call(self, function: Callable[[*Arguments], None], *arguments: *Arguments) -> None:
        """Run it on the HTTP thread, in order. Any thread or signal handler may call this."""
        self._loop.call_soon_threadsafe(function, *arguments)

    def close(self) -> None:
        """Readers get a moment to take what is queued for them."""
        self._server.should_exit = True
        self._thread.join(_LAST_READS_S)
        self.call(self._cut_connections)
        self._thread.join()
        self._loop.run_until_complete(self._loop.shutdown_asyncgens())
        self._loop.close()

    def _serve(self) -> None:
        self._loop.run_until_complete(self._server.serve([self._socket]))

    def _cut_connections(self) -> None:
        for connection in list(self._server.server_state.connections):
            connection.transport.abort()


def _bind(host: str, port: int) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
    except (OSError, UnicodeError) as error:
        raise InputError(f"--host {host}: not an address or a known name ({error})") from None
    try:
        listening = socket.create_server(address, family=family)
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno else error
        raise InputError(f"cannot listen on {host}:{port}: {cause}; try another --port or --host") from None
    # Connections inherit it. Without it, a token can wait 40 ms for the one before to be acknowledged.
    listening.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listening
