"""A stand-in for NIXL's Python package. Its transfers are the host's copies."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial
from types import SimpleNamespace
from typing import Any

from cluster.standins.errors import EngineFault
from cluster.standins.host import BatchCopy, this_host
from cluster.standins.patching import provide
from cluster.standins.world import polled

NIXL_CHANNEL = "nixl"
_LOCAL = ("NIXL_INIT_AGENT", "")

Span = tuple[int, int]  # address and size


class NixlError(EngineFault):
    """NIXL refuses the call."""


class RemoteDisconnect(NixlError):
    """The peer is dead."""


class Agents(dict[str, "NixlAgent"]):
    """Those of one run, by name."""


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


class NixlAgent:
    def __init__(self, agent_name: str, nixl_conf: object = None, instantiate_all: bool = False) -> None:
        self.name, self._host = agent_name, this_host()
        self._agents = self._host.process.world.shared(Agents)
        self._agents[agent_name] = self
        self._registered: list[Span] = []
        self._remotes: dict[str, NixlAgent] = {}
        self._notifications: dict[str, list[bytes]] = {}

    def create_backend(self, backend: str, initParams: object = None) -> None:
        """Every backend is the same here."""

    def get_plugin_list(self) -> list[str]:
        return ["UCX"]

    def get_reg_descs(self, descs: Any, mem_type: str | None = None) -> list[Span]:
        return _spans(descs)

    get_xfer_descs = get_reg_descs

    def register_memory(
        self, reg_list: Any, mem_type: str | None = None, backends: object = ()
    ) -> list[Span]:
        spans = _spans(reg_list)
        self._registered += spans
        for span in spans:
            self._host.register(*span)
        return spans

    def deregister_memory(self, dereg_list: list[Span], backends: object = ()) -> None:
        self._registered = [span for span in self._registered if span not in dereg_list]

    def get_agent_metadata(self) -> bytes:
        return self.name.encode()

    def add_remote_agent(self, metadata: bytes) -> str:
        name = bytes(metadata).decode()
        self._remotes[name] = self._agents[name]
        return name

    def remove_remote_agent(self, agent: str) -> None:
        self._remotes.pop(agent, None)

    def check_remote_metadata(self, agent: str, descs: object = None) -> bool:
        return agent in self._remotes

    def prep_xfer_dlist(
        self, agent_name: str, xfer_list: Any, mem_type: str | None = None, backends: object = ()
    ) -> Descriptors:
        agent = self if agent_name in _LOCAL else self._remote(agent_name)
        return Descriptors(agent, agent._only_registered(_spans(xfer_list)))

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
        return _handle(operation, local, remote, self._remote(remote_xfer_side.agent.name), notif_msg)

    def initialize_xfer(
        self,
        operation: str,
        local_descs: list[Span],
        remote_descs: list[Span],
        remote_agent: str,
        notif_msg: bytes = b"",
        backends: object = (),
    ) -> TransferHandle:
        peer = self._remote(remote_agent)
        return _handle(
            operation,
            self._only_registered(local_descs),
            peer._only_registered(remote_descs),
            peer,
            notif_msg,
        )

    def transfer(self, handle: TransferHandle, notif_msg: bytes = b"") -> str:
        def ended(ok: bool) -> None:
            if ok and (notification := notif_msg or handle.notification):
                self._notify(handle.peer, notification)

        sources, sizes = zip(*handle.sources, strict=True)
        targets = [address for address, _ in handle.targets]
        handle.batch = self._host.plan_copy(sources, targets, sizes).start(on_end=ended)
        return "PROC"

    def check_xfer_state(self, handle: TransferHandle) -> str:
        polled()
        if handle.batch and handle.batch.ok is False and not handle.peer._host.process.alive:
            raise RemoteDisconnect("NIXL_ERR_REMOTE_DISCONNECT")
        return {None: "PROC", True: "DONE", False: "ERR"}[handle.batch.ok if handle.batch else False]

    def get_xfer_telemetry(self, handle: TransferHandle) -> SimpleNamespace:
        size = sum(size for _, size in handle.sources)
        return SimpleNamespace(xferDuration=1, postDuration=1, totalBytes=size, descCount=len(handle.sources))

    def release_xfer_handle(self, handle: TransferHandle) -> None:
        if handle.batch and handle.batch.ok is None:
            raise NixlError("a transfer in progress could not be cancelled")

    def release_dlist_handle(self, handle: Descriptors) -> None:
        handle.spans = []

    def send_notif(self, remote_agent_name: str, notif_msg: bytes, backend: str | None = None) -> None:
        self._notify(self._remote(remote_agent_name), notif_msg)

    def get_new_notifs(self, backends: object = ()) -> dict[str, list[bytes]]:
        polled()
        notifications, self._notifications = self._notifications, {}
        return notifications

    def _remote(self, name: str) -> "NixlAgent":
        if name not in self._remotes:
            raise NixlError("NIXL_ERR_NOT_FOUND: that agent's metadata is not loaded")
        return self._remotes[name]

    def _only_registered(self, spans: list[Span]) -> list[Span]:
        for address, size in spans:
            if not any(start <= address <= start + length - size for start, length in self._registered):
                raise NixlError("NIXL_ERR_NOT_FOUND: a descriptor lies outside the registered memory")
        return spans

    def _notify(self, peer: "NixlAgent", message: bytes | str) -> None:
        text = message.encode() if isinstance(message, str) else bytes(message)
        self._host.send(peer._host, NIXL_CHANNEL, text, partial(peer._receive, self.name))

    def _receive(self, sender: str, message: bytes) -> None:
        self._notifications.setdefault(sender, []).append(message)


def _spans(descs: Any) -> list[Span]:
    """A row starts with address, size and device. One of five numbers also has a stride and a count."""
    if hasattr(descs, "data_ptr") or (len(descs) and hasattr(descs[0], "data_ptr")):
        return [(each.data_ptr(), each.nbytes) for each in (descs if isinstance(descs, list) else [descs])]
    spans = []
    for row in descs.tolist() if hasattr(descs, "tolist") else descs:
        stride, count = row[3:] if len(row) == 5 else (0, 1)
        spans += [(int(row[0]) + place * stride, int(row[1])) for place in range(count)]
    return spans


def _pick(side: Descriptors, indices: Sequence[int]) -> list[Span]:
    if not all(0 <= index < len(side.spans) for index in indices):
        raise NixlError("NIXL_ERR_INVALID_PARAM: an index is out of range")
    return [side.spans[index] for index in indices]


def _handle(
    operation: str, local: list[Span], remote: list[Span], peer: NixlAgent, message: bytes
) -> TransferHandle:
    if not local or [size for _, size in local] != [size for _, size in remote]:
        raise NixlError("NIXL_ERR_INVALID_PARAM: the two sides are empty, or differ in count or size")
    sources, targets = (remote, local) if operation == "READ" else (local, remote)
    return TransferHandle(peer, sources, targets, message)


@cache
def install_nixl() -> None:
    """Call it before the engine imports `nixl`."""
    modes = SimpleNamespace(NIXL_THREAD_SYNC_RW="rw", NIXL_THREAD_SYNC_STRICT="strict")
    api = {"nixl_agent": NixlAgent, "nixl_agent_config": SimpleNamespace, "nixl_thread_sync_t": modes}
    provide("nixl", **api)
    provide("nixl._api", **api)
    provide("nixl._bindings", nixlXferTelemetry=SimpleNamespace, nixlRemoteDisconnectError=RemoteDisconnect)
