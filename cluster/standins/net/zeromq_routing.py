"""Where ZeroMQ's messages go: endpoints, the pipes between sockets, and each socket type's envelope."""

from __future__ import annotations

import struct
from collections import deque
from functools import partial

import zmq

from cluster.standins.host import ZMQ_CHANNEL, CallFault, send_message, socket_fault
from cluster.standins.net.tcp import HOST, Ports
from cluster.standins.world import Process, current

Frames = list[bytes]
_SUBSCRIBING_NS = 1_000_000  # until a publisher has heard what a new subscriber wants


class Switchboard:
    def __init__(self) -> None:
        self.bound: dict[str, Endpoint] = {}
        self.waiting: list[Pipe] = []  # for someone to bind
        self.identities = 0


class Pipe:
    """From a socket that connected to the one that bound. It queues while there is none."""

    def __init__(self, client: Endpoint, address: str, identity: bytes) -> None:
        self.client, self.address, self.identity = client, address, identity
        self.server: Endpoint | None = None
        self.queued: list[Frames] = []
        self.late: dict[Endpoint, deque[tuple[CallFault | None, Frames]]] = {}  # by receiver, in order
        self.accepted_ns = 0
        self.ignored = False  # it is broken, or its ROUTER has a peer with that identity already


class Endpoint:
    """The side of a socket that never blocks."""

    def __init__(self, process: Process, kind: int) -> None:
        self.process, self.type, self.closed = process, kind, False
        self.options: dict[int, int | bytes] = {}
        self.inbox: deque[tuple[Pipe | None, Frames]] = deque()
        self.pipes: list[Pipe] = []
        self.topics: list[bytes] = []
        self.monitor: tuple[Endpoint, int] | None = None
        self._board = process.world.shared(Switchboard)
        self._ports = process.world.shared(Ports)
        self._addresses: list[str] = []
        self._envelope = [b""]
        process.at_exit[self] = self.close

    def bind(self, address: str) -> None:
        if address.startswith("tcp://"):
            port = address.rpartition(":")[2]
            try:
                address = f"tcp://{HOST}:{self._ports.bind(0 if port == '*' else int(port), self)}"
            except OSError:
                raise zmq.ZMQError(zmq.EADDRINUSE) from None
        self.options[zmq.LAST_ENDPOINT] = address.encode()
        address = self._key(address)
        self._addresses.append(address)
        self._board.bound[address] = self  # on an ipc path, the last to bind wins
        for pipe in [pipe for pipe in self._board.waiting if pipe.address == address]:
            self._board.waiting.remove(pipe)
            self._accept(pipe)

    def connect(self, address: str) -> None:
        self.options[zmq.LAST_ENDPOINT] = address.encode()
        self._board.identities += 1
        identity = self.options.get(zmq.IDENTITY) or struct.pack(">BI", 0, self._board.identities)
        assert isinstance(identity, bytes)
        pipe = Pipe(self, self._key(address), identity)
        self.pipes.append(pipe)
        if server := self._board.bound.get(pipe.address):
            server._accept(pipe)
        else:
            self._board.waiting.append(pipe)
            self.report_refusals()

    def close(self) -> None:
        if self.closed:
            return
        self.closed = True
        self.process.at_exit.pop(self, None)
        for address in self._addresses:
            if self._board.bound.get(address) is self:
                del self._board.bound[address]
            if address.startswith("tcp://"):
                del self._ports.bound[int(address.rpartition(":")[2])]
        for pipe in tuple(self.pipes):
            self._hang_up(pipe)

    def new_request(self) -> Frames:
        """A REQ's envelope. Replies to its earlier requests are dropped."""
        self.inbox.clear()
        if self.options.get(zmq.REQ_CORRELATE):
            self._board.identities += 1
            self._envelope = [struct.pack("=I", self._board.identities), b""]
        return self._envelope

    def drop_stale_replies(self) -> None:
        """A REQ does so only as it receives, so a poll says that they can be read."""
        while (
            self.type == zmq.REQ and self.inbox and self.inbox[0][1][: len(self._envelope)] != self._envelope
        ):
            self.inbox.popleft()

    def can_send(self) -> bool:
        if self.type in (zmq.ROUTER, zmq.REP, zmq.PUB, zmq.XPUB):
            return True
        return (
            any(pipe.server for pipe in self.pipes) if self.options.get(zmq.IMMEDIATE) else bool(self.pipes)
        )

    def route(self, frames: Frames, pipe: Pipe | None = None) -> None:
        """`pipe` is where a reply goes."""
        if self.type == zmq.ROUTER:
            pipes = [pipe for pipe in self.pipes if self._identity_of(pipe) == frames[0] and not pipe.ignored]
            frames = frames[1:]
            if not pipes and self.options.get(zmq.ROUTER_MANDATORY):
                raise zmq.ZMQError(zmq.EHOSTUNREACH)
        elif self.type == zmq.REP:
            pipes = [pipe] if pipe in self.pipes else []
        elif self.type in (zmq.PUB, zmq.XPUB):
            since_ns = self.process.world.now_ns - _SUBSCRIBING_NS
            pipes = [pipe for pipe in self.pipes if pipe.server and pipe.accepted_ns <= since_ns]
        else:  # they take turns
            pipes = [pipe for pipe in self.pipes if pipe.server or not self.options.get(zmq.IMMEDIATE)][:1]
            self.pipes = [pipe for pipe in self.pipes if pipe not in pipes] + pipes
        for each in pipes:
            self._send_on(each, frames)

    def report_refusals(self) -> None:
        for pipe in self.pipes:
            if pipe.server is None:
                self._report(zmq.EVENT_CLOSED, pipe)
                self._report(zmq.EVENT_CONNECT_RETRIED, pipe)

    def _send_on(self, pipe: Pipe, frames: Frames) -> None:
        peer = pipe.server if pipe.client is self else pipe.client
        if peer is None:
            pipe.queued.append(frames)
            return
        fault, thread = None, current()
        if thread and thread.process is self.process and not pipe.address.startswith("inproc://"):
            fault = socket_fault(self.process, "zmq.Socket.send", can_break=pipe.address.startswith("tcp://"))
        if fault and fault.kind == "disconnect":
            pipe.client._reconnect(pipe)
        else:
            send_message(
                self.process,
                peer.process,
                ZMQ_CHANNEL,
                frames[-1],
                lambda _: peer._arrive(pipe, frames, fault),
            )

    def _arrive(self, pipe: Pipe, frames: Frames, delay: CallFault | None) -> None:
        """None overtakes a late one on its connection."""
        if self in pipe.late:
            pipe.late[self].append((delay, frames))
        elif delay:
            pipe.late[self] = deque([(delay, frames)])
            self.process.spawn(partial(self._take_late, pipe), "late messages")
        else:
            self._take(pipe, frames)

    def _take_late(self, pipe: Pipe) -> None:
        while pipe.late[self]:
            delay, frames = pipe.late[self].popleft()
            if delay:
                delay.wait()
            self._take(pipe, frames)
        del pipe.late[self]

    def _reconnect(self, pipe: Pipe) -> None:
        """The connection breaks, and all that is on it is lost. To the server, the next is a new peer."""
        assert pipe.server
        pipe.server.pipes.remove(pipe)
        for end in self, pipe.server:
            end._report(zmq.EVENT_DISCONNECTED, pipe)
        pipe.server, pipe.ignored = None, True
        if pipe in self.pipes:
            self.pipes.remove(pipe)
            if self.options.get(zmq.RECONNECT_IVL) != -1:
                self.connect(pipe.address)

    def _take(self, pipe: Pipe, frames: Frames) -> None:
        if pipe.ignored:
            return
        if self.type == zmq.ROUTER:
            frames = [self._identity_of(pipe), *frames]
        if self.type != zmq.SUB or frames[0].startswith(tuple(self.topics)):
            self.inbox.append((pipe, frames))

    def _identity_of(self, pipe: Pipe) -> bytes:
        named = pipe.server.options.get(zmq.IDENTITY) if pipe.client is self and pipe.server else None
        return named if isinstance(named, bytes) else pipe.identity

    def _accept(self, pipe: Pipe) -> None:
        pipe.server, pipe.accepted_ns, pipe.ignored = self, self.process.world.now_ns, False
        for other in self.pipes if self.type == zmq.ROUTER else ():
            if other.identity == pipe.identity and not other.ignored:
                (other if self.options.get(zmq.ROUTER_HANDOVER) else pipe).ignored = True
        self.pipes.append(pipe)
        pipe.client._report(zmq.EVENT_CONNECTED, pipe)
        queued, pipe.queued = pipe.queued, []
        for frames in queued:
            pipe.client._send_on(pipe, frames)

    def _hang_up(self, pipe: Pipe) -> None:
        client, server = pipe.client, pipe.server
        if server:
            server.pipes.remove(pipe)
            (server if self is client else client)._report(zmq.EVENT_DISCONNECTED, pipe)
        elif not (pipe.queued and self.process.alive and self.options.get(zmq.LINGER) != 0):
            self._board.waiting.remove(pipe)
        pipe.server = None
        if self is client or client.options.get(zmq.RECONNECT_IVL) == -1:
            client.pipes.remove(pipe)
        else:
            self._board.waiting.append(pipe)
            client.report_refusals()

    def _report(self, event: int, pipe: Pipe) -> None:
        if self.monitor and self.monitor[1] & event:
            self.monitor[0].inbox.append((None, [struct.pack("=hi", event, 0), pipe.address.encode()]))

    def _key(self, address: str) -> str:
        if address.startswith("tcp://"):
            return f"tcp://{HOST}:{address.rpartition(':')[2]}"
        if address.startswith("inproc://"):
            return f"{address} in {self.process.world.processes.index(self.process)}"
        return address
