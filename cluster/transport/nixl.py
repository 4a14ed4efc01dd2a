"""NVIDIA's NIXL over UCX, which uses RDMA or NVLink where there is one. It is an optional extra."""

import importlib
import ipaddress
import os
import threading
import time
from contextlib import suppress
from typing import Any

import msgspec
import numpy as np
import psutil
import torch
from msgspec import Struct

from cluster.protocol.ids import Address
from cluster.transport.base import Blocks, Identity, Link, TransportError, UnstoppableCopy
from cluster.transport.pool import PageBuffer

_PIECE_BYTES = 32 << 20
_IDLE_US = 100_000
_DEATH_S = 30  # for the news that a peer has died
_POLL_S = 0.00005  # NIXL has no call that waits


class _Region(Struct, frozen=True):
    """Where a pool lies in its owner's memory."""

    start: int
    page_bytes: int
    kind: str
    device: int

    def enter(self) -> None:
        """UCX looks for CUDA's context on the calling thread, and gives up NVLink if it finds none."""
        if self.kind == "VRAM":
            torch.cuda.set_device(self.device)

    def describe(self, agent: Any, blocks: Blocks) -> Any:
        rows = np.empty((len(blocks), 3), np.uint64)
        rows[:, 0] = np.asarray(blocks, np.uint64) * self.page_bytes + self.start
        rows[:, 1:] = self.page_bytes, self.device
        return agent.get_xfer_descs(rows, self.kind)


class NixlTransport:
    def __init__(self, pool: PageBuffer, me: Identity) -> None:
        os.environ.setdefault("NIXL_LOG_LEVEL", "ERROR")
        try:
            nixl = importlib.import_module("nixl")
        except ImportError as error:
            raise TransportError(f"{error}; install it with: pip install nixl") from error
        _confine_ucx(me.ip, pool.on_gpu)
        bindings = vars(nixl._bindings)
        self._errors = (RuntimeError, *(bindings[name] for name in bindings if name.endswith("Error")))
        self._disconnected = bindings["nixlRemoteDisconnectError"]
        kind = "VRAM" if pool.on_gpu else "DRAM"
        self._region = _Region(pool.pages.data_ptr(), pool.page_bytes, kind, pool.pages.device.index or 0)
        self._region.enter()
        try:
            self._agent = _start_agent(nixl, str(me.address))
            self._registration = self._agent.register_memory(pool.pages)
        except self._errors as error:
            raise TransportError(f"NIXL did not start: {error}") from error
        self.offer = msgspec.msgpack.encode((self._agent.get_agent_metadata(), self._region))

    def connect(self, peer: Address, offer: bytes) -> Link:
        metadata, region = msgspec.msgpack.decode(offer, type=tuple[bytes, _Region])
        self._region.enter()
        try:
            name = self._agent.add_remote_agent(metadata)
        except self._errors as error:
            raise TransportError(f"NIXL refused the peer: {error}") from error
        return _NixlLink(self._agent, name, self._region, region, self._errors, self._disconnected)

    def shut_out(self, peer: Address) -> None:
        """NIXL cannot take back the key that lets one peer write."""

    def close(self) -> None:
        self._agent.deregister_memory(self._registration)


class _NixlLink:
    def __init__(
        self,
        agent: Any,
        peer: bytes,
        ours: _Region,
        theirs: _Region,
        errors: tuple[type[Exception], ...],
        disconnected: type[Exception],
    ) -> None:
        self._agent, self._peer, self._errors = agent, peer, errors
        self._ours, self._theirs, self._disconnected = ours, theirs, disconnected
        self._lock = threading.Lock()
        self._copying = False
        self._dead = threading.Event()

    def pull(self, theirs: Blocks, ours: Blocks) -> int:
        return self._copy("READ", ours, theirs)

    def push(self, ours: Blocks, theirs: Blocks) -> int:
        return self._copy("WRITE", ours, theirs)

    def cut(self) -> None:
        """Only UCX can say that nothing more will land, so a copy still waits for its verdict. NIXL would
        not give one for a peer that it has forgotten, so that waits too."""
        with self._lock:
            self._dead.set()
            if not self._copying:
                self._forget()

    def _copy(self, verb: str, ours: Blocks, theirs: Blocks) -> int:
        """The pages of one request land in any order, so only whole pieces count."""
        with self._lock:
            if self._dead.is_set():
                return 0
            self._copying = True
        try:
            self._ours.enter()
            step = max(1, _PIECE_BYTES // self._ours.page_bytes)
            for start in range(0, len(ours), step):
                if self._dead.is_set() or not self._piece(
                    verb, ours[start : start + step], theirs[start : start + step]
                ):
                    return start
            return len(ours)
        finally:
            with self._lock:
                self._copying = False
                if self._dead.is_set():
                    self._forget()

    def _piece(self, verb: str, ours: Blocks, theirs: Blocks) -> bool:
        agent = self._agent
        local, remote = self._ours.describe(agent, ours), self._theirs.describe(agent, theirs)
        try:
            request = agent.initialize_xfer(verb, local, remote, self._peer)
        except self._errors:
            return False  # nothing was posted
        try:
            state = agent.transfer(request)
            while state == "PROC":
                time.sleep(_POLL_S)
                state = agent.check_xfer_state(request)
        except self._errors as error:
            state = error
        if state != "DONE" and not self._has_stopped(verb, state):
            raise UnstoppableCopy(
                f"a NIXL {verb.lower()} failed ({state}) and NIXL cannot cancel it, so its bytes could "
                "still land in blocks that are used again"
            )
        agent.release_xfer_handle(request)
        return bool(state == "DONE")

    def _has_stopped(self, verb: str, failure: object) -> bool:
        """One failed page fails a request while others are on their way, and releasing the request cancels
        none. A read ends with its connection. A write may wait in a living peer's socket."""
        if verb == "READ":
            return isinstance(failure, self._disconnected)
        return self._dead.wait(_DEATH_S)

    def _forget(self) -> None:
        """Or each restart of a peer would leave its connection behind, and its pool mapped."""
        with suppress(*self._errors):  # NIXL forgets a peer by itself once a copy finds it gone
            self._agent.remove_remote_agent(self._peer)


def _start_agent(nixl: Any, name: str) -> Any:
    """The Python wrapper makes the progress thread spin, which takes a whole core from the model. So its
    inner agent is swapped for one whose thread sleeps until there is work."""
    agent = nixl.nixl_agent(name, nixl.nixl_agent_config(backends=[]))
    settings = nixl._bindings.nixlAgentConfig()
    settings.useProgThread = True
    settings.pthrDelay = _IDLE_US
    settings.syncMode = nixl._bindings.NIXL_THREAD_SYNC_STRICT
    agent.agent = nixl._bindings.nixlAgent(name, settings)
    agent.create_backend("UCX")
    return agent


def _confine_ucx(ip: str, on_gpu: bool) -> None:
    """UCX would listen on every interface. Its shared-memory transports are left out, since they do not
    notice a dead peer. On a cluster, a user's own settings win: RDMA devices must be named there."""
    interface = next(
        (
            name
            for name, addresses in psutil.net_if_addrs().items()
            if any(a.address == ip for a in addresses)
        ),
        None,
    )
    if interface is None:
        raise TransportError(f"no network interface has the node's address {ip}")
    settings = {"UCX_NET_DEVICES": interface, "UCX_TLS": "tcp,self,cuda" if on_gpu else "tcp,self"}
    for name, value in settings.items():
        if name not in os.environ or ipaddress.ip_address(ip).is_loopback:
            os.environ[name] = value
    if os.environ["UCX_TLS"] == settings["UCX_TLS"]:
        # Beside a system's RDMA libraries, the wheel's own copies of them crash the process as it exits.
        os.environ.setdefault("UCX_MODULES", "^ib,rdmacm")
