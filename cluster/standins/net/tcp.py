"""The ports of the one simulated host, and as much of a socket as finding and listening on a port takes."""

import asyncio
import errno
import socket
from collections.abc import Callable
from functools import cache, partial
from typing import Any

from cluster.standins.patching import simulate
from cluster.standins.world import this_thread, unsupported

HOST = "127.0.0.1"
_FIRST_FREE_PORT = 40000


class Ports:
    def __init__(self) -> None:
        self.bound: dict[int, object] = {}
        self._next = _FIRST_FREE_PORT

    def bind(self, port: int, owner: object) -> int:
        """Port 0 asks for a free one."""
        if port in self.bound:
            raise OSError(errno.EADDRINUSE, f"Address already in use: port {port}")
        while not port or port in self.bound:
            port, self._next = self._next, self._next + 1
        self.bound[port] = owner
        return port


class Socket:
    def __init__(self, family: int = socket.AF_INET, type: int = socket.SOCK_STREAM, *_: object) -> None:
        self.family, self.type = family, type
        self.listener: Listener | None = None
        self._process = this_thread().process
        self._ports = self._process.world.shared(Ports)
        self._host, self._port, self._open = HOST, 0, True

    def bind(self, address: tuple[str, int]) -> None:
        if self.family == socket.AF_UNIX:
            unsupported("Unix sockets")
        self._host, self._port = address[0] or "0.0.0.0", self._ports.bind(address[1], self)
        self._process.at_exit[self] = self.close

    def connect(self, address: object) -> None:
        if self.type != socket.SOCK_DGRAM:  # which sends nothing, and is how programs learn their address
            unsupported("plain TCP connections")

    def getsockname(self) -> tuple[str, int]:
        return self._host, self._port

    def fileno(self) -> int:
        return self._port if self._open else -1

    def close(self) -> None:
        if self._ports.bound.get(self._port) is self:
            del self._ports.bound[self._port]
        self._process.at_exit.pop(self, None)
        self._open = False

    def __enter__(self) -> "Socket":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _no_effect(self, *_: object) -> None:
        pass

    listen = setsockopt = setblocking = settimeout = set_inheritable = _no_effect

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        unsupported(f"socket.{name}")


class Listener(asyncio.AbstractServer):
    """An asyncio server. Each connection carries one request, and ends when the server closes it."""

    def __init__(self, loop: asyncio.AbstractEventLoop, sock: Socket, protocol: Callable[[], Any]) -> None:
        self.sockets = [sock]
        self._loop, self._protocol = loop, protocol
        sock.listener = self

    def request(self, data: bytes, delay: Callable[[], object] | None = None) -> "Connection":
        connection = Connection(self._loop, self.sockets[0])
        arrive = partial(self._loop.call_soon_threadsafe, connection.open, self._protocol, data)
        if delay:
            this_thread().process.spawn(lambda: (delay(), self.is_serving() and arrive()), "late request")
        else:
            arrive()
        return connection

    def close(self) -> None:
        self.sockets[0].close()

    async def wait_closed(self) -> None:
        pass

    async def start_serving(self) -> None:
        pass

    async def serve_forever(self) -> None:
        await self._loop.create_future()

    def get_loop(self) -> asyncio.AbstractEventLoop:
        return self._loop

    def is_serving(self) -> bool:
        return self.sockets[0].fileno() >= 0

    def close_clients(self) -> None:
        pass

    abort_clients = close_clients


class Connection(asyncio.Transport):
    def __init__(self, loop: asyncio.AbstractEventLoop, sock: Socket) -> None:
        super().__init__({"sockname": sock.getsockname(), "peername": (HOST, 1)})
        self.reply = bytearray()
        self._loop, self._sock, self._closing = loop, sock, False
        self._protocol: Any = None

    def open(self, protocol: Callable[[], Any], data: bytes) -> None:
        self._protocol = protocol()
        self._protocol.connection_made(self)
        self._protocol.data_received(data)

    def write(self, data: Any) -> None:
        self.reply += data

    def is_closing(self) -> bool:
        return self._closing or self._sock.fileno() < 0

    def close(self) -> None:
        if not self._closing:
            self._closing = True
            self._loop.call_soon(self._protocol.connection_lost, None)

    abort = close

    def pause_reading(self) -> None:
        pass

    resume_reading = pause_reading


def new_socket(_: type, *arguments: Any, **keywords: Any) -> Socket:
    return Socket(*arguments, **keywords)


def addresses_of(host: object, port: Any, family: int = 0, type: int = 0, *_: object, **__: object) -> Any:
    return [(socket.AF_INET, type or socket.SOCK_STREAM, 0, "", (HOST, int(port or 0)))]


@cache
def install_tcp() -> None:
    simulate(
        {
            "socket:socket.__new__": new_socket,
            "socket:getaddrinfo": addresses_of,
            "socket:gethostname": lambda: this_thread().process.name,  # so that paths made from it differ
            "socket:gethostbyname": lambda _: HOST,
        }
    )
