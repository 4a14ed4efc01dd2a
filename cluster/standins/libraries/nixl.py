"""A stand-in for NIXL's Python package. Its transfers are the host's copies."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial
from types import SimpleNamespace
from typing import Any, NamedTuple

from cluster.standins.calls import library_call
from cluster.standins.errors import EngineFault
from cluster.standins.host import BatchCopy, this_host
from cluster.standins.patching import provide
from cluster.standins.world import polled

NIXL_CHANNEL = "nixl"
_LOCAL = ("NIXL_INIT_AGENT", "")
_MEMORY_TYPES = {"cpu": "DRAM", "cuda": "VRAM"}  # their older names


class Span(NamedTuple):
    address: int
    size: int
    device: tuple[str, int]  # the type of memory, and which one of that type

    def holds(self, other: "Span") -> bool:
        return self.device == other.device and 0 <= other.address - self.address <= self.size - other.size


class NixlError(EngineFault):
    """NIXL refuses the call."""


class RemoteDisconnect(NixlError):
    """The peer is dead, or the connection to it is down."""


class AgentMetadata(NamedTuple):
    agent: "NixlAgent"
    registered: tuple[Span, ...]  # when it was taken


class NixlMetadata(list[AgentMetadata]):
    """Those of one run. What an agent gives its peers is a place in this list."""


@dataclass
class Descriptors:
    agent: "NixlAgent"
    spans: list[Span]


@dataclass(eq=False)
class TransferHandle:
    peer: "NixlAgent"
    sources: list[Span]
    targets: list[Span]
    notification: bytes
    batch: BatchCopy | None = None
    notified: bool = False


class NixlAgent:
    def __init__(self, agent_name: str, nixl_conf: object = None, instantiate_all: bool = False) -> None:
        self.name, self._host = agent_name, this_host()
        self._published = self._host.process.world.shared(NixlMetadata)
        self._registered: list[Span] = []
        self._remotes: dict[str, AgentMetadata] = {}
        self._disconnected: set[str] = set()  # NIXL never connects again by itself
        self._notifications: dict[str, list[bytes]] = {}

    def create_backend(self, backend: str, initParams: object = None) -> None:
        """Every backend is the same here."""

    def get_plugin_list(self) -> list[str]:
        return ["UCX"]

    def get_reg_descs(self, descs: Any, mem_type: str | None = None) -> list[Span]:
        return _spans(descs, mem_type)

    get_xfer_descs = get_reg_descs

    def register_memory(
        self, reg_list: Any, mem_type: str | None = None, backends: object = ()
    ) -> list[Span]:
        spans = _spans(reg_list, mem_type)
        self._registered += spans
        for span in spans:
            self._host.register(span.address, span.size)
        return spans

    def deregister_memory(self, dereg_list: list[Span], backends: object = ()) -> None:
        self._registered = [span for span in self._registered if span not in dereg_list]

    def get_agent_metadata(self) -> bytes:
        metadata = AgentMetadata(self, tuple(self._registered))
        if metadata not in self._published:
            self._published.append(metadata)
        return str(self._published.index(metadata)).encode()

    def add_remote_agent(self, metadata: bytes) -> str:
        _nixl_call("add_remote_agent", "handshake")
        agent, registered = self._published[int(metadata)]
        known = self._remotes[agent.name].registered if agent.name in self._remotes else ()
        self._remotes[agent.name] = AgentMetadata(agent, (*known, *registered))
        return agent.name

    def remove_remote_agent(self, agent: str) -> None:
        self._remotes.pop(agent, None)
        self._disconnected.discard(agent)

    def check_remote_metadata(self, agent: str, descs: object = None) -> bool:
        return agent in self._remotes

    def prep_xfer_dlist(
        self, agent_name: str, xfer_list: Any, mem_type: str | None = None, backends: object = ()
    ) -> Descriptors:
        _nixl_call("prep_xfer_dlist", "handshake", can_disconnect=False)
        local = agent_name in _LOCAL
        agent, registered = (self, self._registered) if local else self._remote(agent_name)
        return Descriptors(agent, _only_registered(_spans(xfer_list, mem_type), registered))

    def make_prepped_xfer(
        self,
        operation: str,
        local_xfer_side: Descriptors,
        local_indices: Sequence[int],
        remote_xfer_side: Descriptors,
        remote_indices: Sequence[int],
        notif_msg: bytes = b"",
        backends: object = (),
        skip_desc_merge: bool = False,
    ) -> TransferHandle:
        local, remote = _pick(local_xfer_side, local_indices), _pick(remote_xfer_side, remote_indices)
        handle = _handle(operation, local, remote, self._remote(remote_xfer_side.agent.name).agent, notif_msg)
        _nixl_call("make_prepped_xfer", "transfer", handle, can_disconnect=False)
        return handle

    def initialize_xfer(
        self,
        operation: str,
        local_descs: list[Span],
        remote_descs: list[Span],
        remote_agent: str,
        notif_msg: bytes = b"",
        backends: object = (),
    ) -> TransferHandle:
        peer, registered = self._remote(remote_agent)
        local = _only_registered(local_descs, self._registered)
        handle = _handle(operation, local, _only_registered(remote_descs, registered), peer, notif_msg)
        _nixl_call("initialize_xfer", "transfer", handle, can_disconnect=False)
        return handle

    def transfer(self, handle: TransferHandle, notif_msg: bytes = b"") -> str:
        _nixl_call("transfer", "transfer", handle)
        if handle.batch and handle.batch.ok is None:
            raise NixlError("NIXL_ERR_REPOST_ACTIVE")
        if self._host.fault_for("transfer", "connection", ["library_refusal"]):
            self._disconnected.add(handle.peer.name)
        self._must_reach(handle.peer)
        handle.notification, handle.notified = notif_msg or handle.notification, False
        sources, sizes, _ = zip(*handle.sources, strict=True)
        handle.batch = self._host.plan_copy(sources, [each.address for each in handle.targets], sizes).start()
        return "PROC"

    def check_xfer_state(self, handle: TransferHandle) -> str:
        """It never gives the "ERR" that NIXL documents, since NIXL's binding raises first."""
        polled()
        if handle.batch is None:
            raise NixlError("NIXL_ERR_NOT_POSTED")
        # An error in one descriptor leaves the others running, but nothing lands once a connection is down.
        _nixl_call("check_xfer_state", "poll", handle, can_disconnect=handle.batch.ok is not None)
        if handle.batch.ok is False:
            self._must_reach(handle.peer)
            raise NixlError("NIXL_ERR_BACKEND")
        self._notify_if_done(handle)
        return "DONE" if handle.batch.ok else "PROC"

    def get_xfer_telemetry(self, handle: TransferHandle) -> SimpleNamespace:
        size = sum(each.size for each in handle.sources)
        return SimpleNamespace(xferDuration=1, postDuration=1, totalBytes=size, descCount=len(handle.sources))

    def release_xfer_handle(self, handle: TransferHandle) -> None:
        """One that is running goes on writing, and its notification is never sent."""
        self._notify_if_done(handle)

    def release_dlist_handle(self, handle: Descriptors) -> None:
        handle.spans = []

    def send_notif(self, remote_agent_name: str, notif_msg: bytes, backend: str | None = None) -> None:
        _nixl_call("send_notif", "notify")
        peer = self._remote(remote_agent_name).agent
        self._must_reach(peer)
        self._notify(peer, notif_msg)

    def get_new_notifs(self, backends: object = ()) -> dict[str, list[bytes]]:
        polled()
        _nixl_call("get_new_notifs", "receive", can_disconnect=False)
        notifications, self._notifications = self._notifications, {}
        return notifications

    def _remote(self, name: str) -> AgentMetadata:
        if name not in self._remotes:
            raise NixlError("NIXL_ERR_NOT_FOUND: that agent's metadata is not loaded")
        return self._remotes[name]

    def _must_reach(self, peer: "NixlAgent") -> None:
        if not peer._host.process.alive or peer.name in self._disconnected:
            raise RemoteDisconnect("NIXL_ERR_REMOTE_DISCONNECT")

    def _notify_if_done(self, handle: TransferHandle) -> None:
        """The end of a copy sends nothing until its initiator looks."""
        if handle.batch and handle.batch.ok and handle.notification and not handle.notified:
            handle.notified = True
            self._notify(handle.peer, handle.notification)

    def _notify(self, peer: "NixlAgent", message: bytes | str) -> None:
        text = message.encode() if isinstance(message, str) else bytes(message)
        self._host.send(peer._host, NIXL_CHANNEL, text, partial(peer._receive, self.name))

    def _receive(self, sender: str, message: bytes) -> None:
        self._notifications.setdefault(sender, []).append(message)


def _nixl_call(
    name: str, target: str, handle: TransferHandle | None = None, can_disconnect: bool = True
) -> None:
    """NIXL has no code for a refusal. The nearest thing is a connection that is down."""
    blocks = [each.address for each in handle.targets] if handle else []
    if library_call(name, target, blocks, can_refuse=can_disconnect, error=NixlError):
        raise RemoteDisconnect("NIXL_ERR_REMOTE_DISCONNECT")


def _memory_type(tensor: Any) -> str:
    """Only a tensor that stands for a device's has an index."""
    return "DRAM" if tensor.device.index is None else "VRAM"


def _spans(descs: Any, mem_type: str | None) -> list[Span]:
    """A row starts with address, size and device. One of five numbers also has a stride and a count."""
    if hasattr(descs, "data_ptr") or (len(descs) and hasattr(descs[0], "data_ptr")):
        tensors = descs if isinstance(descs, list) else [descs]
        return [Span(each.data_ptr(), each.nbytes, (_memory_type(each), 0)) for each in tensors]
    if len(descs) and isinstance(descs[0], Span):
        return list(descs)
    kind, spans = _MEMORY_TYPES.get(str(mem_type), str(mem_type)), list[Span]()
    for row in descs.tolist() if hasattr(descs, "tolist") else descs:
        stride, count = row[3:] if len(row) == 5 else (0, 1)
        size, device = int(row[1]), (kind, int(row[2]))
        spans += [Span(int(row[0]) + place * stride, size, device) for place in range(count)]
    return spans


def _only_registered(spans: list[Span], registered: Sequence[Span]) -> list[Span]:
    if not all(any(region.holds(span) for region in registered) for span in spans):
        raise NixlError("NIXL_ERR_NOT_FOUND: a descriptor lies outside the registered memory")
    return spans


def _pick(side: Descriptors, indices: Sequence[int]) -> list[Span]:
    if not all(0 <= index < len(side.spans) for index in indices):
        raise NixlError("NIXL_ERR_INVALID_PARAM: an index is out of range")
    return [side.spans[index] for index in indices]


def _handle(
    operation: str, local: list[Span], remote: list[Span], peer: NixlAgent, message: bytes
) -> TransferHandle:
    if not local or [each.size for each in local] != [each.size for each in remote]:
        raise NixlError("NIXL_ERR_INVALID_PARAM: the two sides are empty, or differ in count or size")
    sources, targets = {"READ": (remote, local), "WRITE": (local, remote)}[operation]
    return TransferHandle(peer, sources, targets, message)


@cache
def install_nixl() -> None:
    """Call it before the engine imports `nixl`."""
    modes = SimpleNamespace(NIXL_THREAD_SYNC_RW="rw", NIXL_THREAD_SYNC_STRICT="strict")
    api = {"nixl_agent": NixlAgent, "nixl_agent_config": SimpleNamespace, "nixl_thread_sync_t": modes}
    provide("nixl", **api)
    provide("nixl._api", **api)
    provide("nixl._bindings", nixlXferTelemetry=SimpleNamespace, nixlRemoteDisconnectError=RemoteDisconnect)
