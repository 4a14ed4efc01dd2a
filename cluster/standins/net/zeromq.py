"""pyzmq's sockets, blocking and asyncio. Messages arrive at once, in order, and queues have no limit."""

import json
import pickle
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any

import zmq
import zmq.asyncio

from cluster.standins.net.loops import running_loop
from cluster.standins.net.zeromq_routing import Endpoint, Frames, Pipe
from cluster.standins.patching import simulate
from cluster.standins.python.descriptors import Descriptor
from cluster.standins.world import polled, this_thread, unsupported, wait_until

_POLLIN, _POLLOUT = int(zmq.POLLIN), int(zmq.POLLOUT)  # an enum's operators are slow, and every turn polls


class ZmqSocket:
    def __init__(self, context: Any, kind: int) -> None:
        endpoint = Endpoint(this_thread().process, kind)
        endpoint.options |= getattr(context, "sockopts", {})
        vars(self).update(context=context, type=kind, socket_type=kind, endpoint=endpoint)
        self._unsent: Frames = []
        self._unread: Frames = []
        self._reply_to: tuple[Pipe | None, Frames] | None = None  # a REP's envelope
        self._awaits_reply = False  # a REQ's turn
        self._terminated = False
        self._lingering: list[Pipe] = []
        this_thread().process.attached.setdefault(ZmqSocket, {})[endpoint] = self

    context: Any
    type: int
    endpoint: Endpoint

    def setsockopt(self, option: int, value: Any) -> None:
        value = value.encode() if isinstance(value, str) else value
        if option == zmq.SUBSCRIBE:
            self.endpoint.topics.append(value)
        self.endpoint.options[option] = value

    def getsockopt(self, option: int) -> Any:
        known = {zmq.RCVMORE: int(bool(self._unread)), zmq.TYPE: self.type}
        if option == zmq.EVENTS:
            return self.events()
        if option == zmq.FD:
            unsupported("a ZeroMQ socket's file descriptor")
        return known[option] if option in known else self.endpoint.options.get(option, -1)  # type: ignore[index]

    def getsockopt_string(self, option: int) -> str:
        return str(self.getsockopt(option).decode())

    set, setsockopt_string, get, get_string = setsockopt, setsockopt, getsockopt, getsockopt_string

    def __setattr__(self, name: str, value: Any) -> None:
        if name.upper() in zmq.SocketOption.__members__:
            self.setsockopt(zmq.SocketOption[name.upper()], value)
        else:
            vars(self)[name] = value

    def __getattr__(self, name: str) -> Any:
        if name.upper() in zmq.SocketOption.__members__:
            return self.getsockopt(zmq.SocketOption[name.upper()])
        if name.startswith("_") or not hasattr(zmq.Socket, name):
            raise AttributeError(name)
        unsupported(f"zmq.Socket.{name}")

    def bind(self, address: str) -> None:
        self.endpoint.bind(address)

    def bind_to_random_port(self, address: str, *_: object, **__: object) -> int:
        self.bind(f"{address}:*")
        return int(self.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2])

    def connect(self, address: str) -> None:
        self.endpoint.connect(address)

    @property
    def closed(self) -> bool:
        return self.endpoint.closed

    def close(self, linger: int | None = None) -> None:
        if linger is not None:
            self.setsockopt(zmq.LINGER, linger)
        self._lingering += [pipe for pipe in self.endpoint.pipes if pipe.queued]
        self.endpoint.close()
        if not self._lingering:
            self.endpoint.process.attached.get(ZmqSocket, {}).pop(self.endpoint, None)

    def linger_on(self) -> None:
        """Once closed, it still tries to send what it has queued for a peer that is not there."""
        if timeout_ms := self.getsockopt(zmq.LINGER):
            wait_until(lambda: not any(pipe.queued for pipe in self._lingering), _seconds(timeout_ms))
        for pipe in self._lingering:
            pipe.queued.clear()
        self.endpoint.process.attached.get(ZmqSocket, {}).pop(self.endpoint, None)

    def __enter__(self) -> "ZmqSocket":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def get_monitor_socket(self, events: int | None = None, addr: object = None) -> "ZmqSocket":
        monitor = type(self)(self.context, zmq.PAIR)
        self.endpoint.monitor = monitor.endpoint, events or zmq.EVENT_ALL
        self.endpoint.report_refusals()
        return monitor

    def disable_monitor(self) -> None:
        self.endpoint.monitor = None

    def events(self) -> int:
        readable = self._unread or self.endpoint.inbox
        return (_POLLIN if readable else 0) | (_POLLOUT if self.endpoint.can_send() else 0)

    def poll(self, timeout: float | None = None, flags: int = zmq.POLLIN) -> Any:
        flags = int(flags)
        return self._when(lambda: self.events() & flags, lambda: self.events() & flags, _seconds(timeout))

    def send(self, data: Any, flags: int = 0, *_: object, **__: object) -> Any:
        return self.send_multipart([data], flags)

    def send_multipart(self, parts: Iterable[Any], flags: int = 0, *_: object, **__: object) -> Any:
        frames = [bytes(memoryview(part)) for part in parts]
        return self._operate(_POLLOUT, zmq.SNDTIMEO, flags, lambda: self._put(frames, flags))

    def send_string(self, text: str, flags: int = 0, **_: object) -> Any:
        return self.send(text.encode(), flags)

    def send_json(self, value: object, flags: int = 0, **_: object) -> Any:
        return self.send_string(json.dumps(value), flags)

    def send_pyobj(self, value: object, flags: int = 0, **_: object) -> Any:
        return self.send(pickle.dumps(value), flags)

    def recv(self, flags: int = 0, copy: bool = True, track: bool = False) -> Any:
        return self._receive(flags, bytes if copy else zmq.Frame)

    def recv_multipart(self, flags: int = 0, copy: bool = True, track: bool = False) -> Any:
        def take() -> list[Any]:
            frames = [self._next_frame(), *self._unread]
            self._unread = []
            return frames if copy else [zmq.Frame(frame) for frame in frames]

        return self._operate(_POLLIN, zmq.RCVTIMEO, flags, take)

    def recv_string(self, flags: int = 0) -> Any:
        return self._receive(flags, bytes.decode)

    def recv_json(self, flags: int = 0) -> Any:
        return self._receive(flags, json.loads)

    def recv_pyobj(self, flags: int = 0) -> Any:
        return self._receive(flags, pickle.loads)

    def _receive(self, flags: int, decode: Callable[[bytes], Any]) -> Any:
        return self._operate(_POLLIN, zmq.RCVTIMEO, flags, lambda: decode(self._next_frame()))

    def _operate(self, event: int, timeout_option: int, flags: int, act: Callable[[], Any]) -> Any:
        out_of_turn = self.type == zmq.REQ and not self._unread and self._awaits_reply != (event == _POLLIN)
        if out_of_turn and not (self._awaits_reply and self.endpoint.options.get(zmq.REQ_RELAXED)):
            raise zmq.ZMQError(zmq.EFSM)

        def is_ready() -> int:
            self.endpoint.drop_stale_replies()
            return self.events() & event

        def finish() -> Any:
            if not is_ready():
                raise zmq.Again
            return act()

        timeout_s = 0 if flags & zmq.NOBLOCK else _seconds(self.getsockopt(timeout_option))
        return self._when(is_ready, finish, timeout_s)

    def _when(self, until: Callable[[], object], result: Callable[[], Any], timeout_s: float | None) -> Any:
        def finish() -> Any:
            if self._terminated:
                raise zmq.ContextTerminated
            if self.closed:
                raise zmq.ZMQError(zmq.ENOTSOCK)
            return result()

        return self._wait(lambda: self.closed or until(), finish, timeout_s)

    @staticmethod
    def _wait(until: Callable[[], object], result: Callable[[], Any], timeout_s: float | None) -> Any:
        polled()
        if timeout_s != 0:
            wait_until(until, timeout_s)
        return result()

    def _put(self, frames: Frames, flags: int) -> None:
        self._unsent += frames
        if flags & zmq.SNDMORE:
            return
        frames, self._unsent, pipe = self._unsent, [], None
        if self.type == zmq.REQ:
            frames, self._awaits_reply = [*self.endpoint.new_request(), *frames], True
        elif self.type == zmq.REP:
            if self._reply_to is None:
                raise zmq.ZMQError(zmq.EFSM)
            (pipe, envelope), self._reply_to = self._reply_to, None
            frames = envelope + frames
        self.endpoint.route(frames, pipe)

    def _next_frame(self) -> bytes:
        if not self._unread:
            pipe, frames = self.endpoint.inbox.popleft()
            body = frames.index(b"") + 1 if self.type in (zmq.REQ, zmq.REP) else 0
            self._reply_to, self._unread, self._awaits_reply = (pipe, frames[:body]), frames[body:], False
        return self._unread.pop(0)


class AsyncZmqSocket(ZmqSocket):
    @staticmethod
    def _wait(until: Callable[[], object], result: Callable[[], Any], timeout_s: float | None) -> Any:
        return running_loop().when(until, result, timeout_s)


def _seconds(timeout_ms: float | None) -> float | None:
    return None if timeout_ms is None or timeout_ms < 0 else timeout_ms / 1000


def new_zmq_socket(context: Any, socket_type: int, *_: object, **__: object) -> ZmqSocket:
    return (AsyncZmqSocket if isinstance(context, zmq.asyncio.Context) else ZmqSocket)(context, socket_type)


def terminate(context: Any, linger: int | None = None) -> None:
    """Only for the calling process: `Context.instance()` is one object for all of them."""
    sockets = this_thread().process.attached.get(ZmqSocket, {}).values()
    own = [sock for sock in sockets if sock.context is context]
    for sock in own:
        sock._terminated = True
        if not sock.closed:
            sock.close(linger)
    for sock in own:
        sock.linger_on()


def poll_sockets(poller: Any, timeout: float | None = None) -> Any:
    watched = [
        (each, each if isinstance(each, ZmqSocket) else Descriptor(each), int(flags))
        for each, flags in poller.sockets
    ]

    def ready() -> list[tuple[object, int]]:
        return [(each, events) for each, source, flags in watched if (events := source.events() & flags)]

    kind = AsyncZmqSocket if isinstance(poller, zmq.asyncio.Poller) else ZmqSocket
    return kind._wait(ready, ready, _seconds(timeout))


@cache
def install_zeromq() -> None:
    simulate(
        {
            "zmq:Context.socket": new_zmq_socket,
            "zmq:Context.term": terminate,
            "zmq:Context.destroy": terminate,
            "zmq:Poller.poll": poll_sockets,
            "zmq.asyncio:Poller.poll": poll_sockets,
        }
    )
