"""A stand-in for Mooncake's transfer engine, as of 0.3.13. Its transfers are the host's copies."""

import os
from collections.abc import Sequence
from functools import cache

from cluster.standins.calls import library_call
from cluster.standins.host import this_host
from cluster.standins.net.tcp import Ports
from cluster.standins.patching import provide
from cluster.standins.world import wait_until

_FAILED, _NOT_REGISTERED, _OVERLAPS, _NO_HANDSHAKE = -1, -3, -7, -102
_TIMEOUT_S, _SHORTEST_TIMEOUT_S = 30, 5


class TransferEngines(dict[int, "TransferEngine"]):
    """Those of one run, by port."""


class TransferEngine:
    def __init__(self) -> None:
        self._host = this_host()
        self._engines = self._host.process.world.shared(TransferEngines)
        self._registered: dict[int, int] = {}  # sizes, by address
        self._port = 0
        self._timeout_s = max(_SHORTEST_TIMEOUT_S, int(os.environ.get("MC_TRANSFER_TIMEOUT", _TIMEOUT_S)))

    def initialize(self, hostname: str, metadata_server: str, protocol: str, device_name: str) -> int:
        self._port = self._host.process.world.shared(Ports).bind(0, self)
        self._engines[self._port] = self
        return 0

    def get_rpc_port(self) -> int:
        return self._port

    def get_engine(self) -> "TransferEngine":
        return self

    def send_probe(self, peer: str) -> int:
        refused = library_call("send_probe", "handshake", can_refuse=True)
        return 0 if self._peer(peer) and not refused else _NO_HANDSHAKE

    def register_memory(self, address: int, size: int, location: str = "*") -> int:
        if size <= 0:
            return _FAILED
        if any(start < address + size and address < start + room for start, room in self._registered.items()):
            return _OVERLAPS
        self._registered[address] = size
        self._host.register(address, size)
        return 0

    def unregister_memory(self, address: int) -> int:
        return 0 if self._registered.pop(address, 0) else _NOT_REGISTERED

    def batch_register_memory(
        self, addresses: Sequence[int], sizes: Sequence[int], location: str = "*"
    ) -> int:
        return min(map(self.register_memory, addresses, sizes), default=0)

    def batch_unregister_memory(self, addresses: Sequence[int]) -> int:
        return min(map(self.unregister_memory, addresses), default=0)

    def transfer_sync_write(self, peer: str, local: int, remote: int, size: int) -> int:
        return self._transfer(peer, [local], [remote], [size], write=True)

    def transfer_sync_read(self, peer: str, local: int, remote: int, size: int) -> int:
        return self._transfer(peer, [local], [remote], [size], write=False)

    def batch_transfer_sync_write(
        self, peer: str, local: Sequence[int], remote: Sequence[int], sizes: Sequence[int]
    ) -> int:
        return self._transfer(peer, local, remote, sizes, write=True)

    def batch_transfer_sync_read(
        self, peer: str, local: Sequence[int], remote: Sequence[int], sizes: Sequence[int]
    ) -> int:
        return self._transfer(peer, local, remote, sizes, write=False)

    def _transfer(
        self, peer: str, local: Sequence[int], remote: Sequence[int], sizes: Sequence[int], write: bool
    ) -> int:
        sources, targets = (local, remote) if write else (remote, local)
        if library_call(
            f"transfer_sync_{'write' if write else 'read'}", "transfer", targets, can_refuse=True
        ):
            return _FAILED
        other = self._peer(peer)
        if other is None or not len(local) == len(remote) == len(sizes):
            return _FAILED
        if not (
            is_registered(self._registered, local, sizes) and is_registered(other._registered, remote, sizes)
        ):
            return _FAILED
        batch = self._host.plan_copy(sources, targets, sizes).start()
        # At a failure or its timeout Mooncake returns and cancels nothing, so bytes may still arrive.
        if not wait_until(lambda: batch.ok or batch.failing, self._timeout_s, exact=True) and self._peer(
            peer
        ):
            self._host.mark("transfer_timed_out")
        else:
            wait_until(lambda: batch.ok or batch.failing)  # one to a dead peer is bound to fail
        if not batch.ok:  # a batch fails as one, whichever request was struck
            self._host.excuse("batch-failed" if batch.failing else "copy-timed-out", targets)
        return 0 if batch.ok else _FAILED

    def _peer(self, name: str) -> "TransferEngine | None":
        other = self._engines.get(int(name.rpartition(":")[2]))
        return other if other and other._host.process.alive else None


def is_registered(registered: dict[int, int], addresses: Sequence[int], sizes: Sequence[int]) -> bool:
    return all(
        any(start <= address <= start + room - size for start, room in registered.items())
        for address, size in zip(addresses, sizes, strict=True)
    )


@cache
def install_mooncake() -> None:
    """Call it before the engine imports `mooncake`."""
    provide("mooncake.engine", TransferEngine=TransferEngine)
