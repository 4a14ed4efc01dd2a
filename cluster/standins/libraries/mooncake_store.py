"""A stand-in for Mooncake's store, as of 0.3.13: its clients, and the master that they share.

Each client lends a segment of memory. Its objects are lost when it dies, and evicted when it is full.
As over RDMA, a buffer must be registered.
"""

import ctypes
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache

from cluster.standins.calls import library_call
from cluster.standins.host import this_host
from cluster.standins.libraries.mooncake import is_registered
from cluster.standins.patching import provide
from cluster.standins.world import wait_until

_NO_ROOM, _INVALID, _NOT_READY, _NOT_FOUND = -200, -600, -703, -704
_LEASE_EXPIRED, _TRANSFER_FAILED, _RPC_FAILED = -707, -800, -900
_LEASE_NS = 10 * 10**9  # a look-up keeps an object from eviction for this long
_CLIENT_TTL_NS = 10 * 10**9  # until the master notices that a client has died
_EVICTION_PERIOD_NS = 10**7

Pieces = tuple[Sequence[int], Sequence[int]]  # an object's addresses and sizes in the caller's memory


@dataclass(eq=False)
class LentSegment:
    free_bytes: int
    died_ns: int | None = None


@dataclass(eq=False)
class StoredObject:
    segment: LentSegment
    data: "ctypes.Array[ctypes.c_char]"
    complete: bool = False
    leased_until_ns: int = 0


@dataclass
class Master:
    segments: list[LentSegment] = field(default_factory=list)
    objects: dict[str, StoredObject] = field(default_factory=dict)
    removed: set[str] = field(default_factory=set)
    shortage: tuple[int, int] | None = None  # when it will evict, and how many bytes a put lacked

    def find(self, key: str, now_ns: int) -> StoredObject | None:
        self._evict_if_due(now_ns)
        found = self.objects.get(key)
        if found and found.segment.died_ns is not None and now_ns >= found.segment.died_ns + _CLIENT_TTL_NS:
            self.remove(key)
        return self.objects.get(key)

    def lease(self, key: str, now_ns: int) -> StoredObject | None:
        if (found := self.find(key, now_ns)) and found.complete:
            found.leased_until_ns = now_ns + _LEASE_NS
            return found
        return None

    def reserve(self, key: str, size: int, now_ns: int) -> StoredObject | None:
        """A full store refuses, and makes room a moment later."""
        segment = self._roomiest()
        if segment is None or segment.free_bytes < size:
            due_ns, wanted = self.shortage or (now_ns + _EVICTION_PERIOD_NS, 0)
            self.shortage = due_ns, wanted + size
            return None
        segment.free_bytes -= size
        self.objects[key] = StoredObject(segment, ctypes.create_string_buffer(size), False, now_ns)
        return self.objects[key]

    def remove(self, key: str) -> None:
        self.removed.add(key)
        removed = self.objects.pop(key)
        removed.segment.free_bytes += len(removed.data)

    def has_lost(self, key: str) -> bool:
        found = self.objects.get(key)
        return found.segment.died_ns is not None if found and found.complete else key in self.removed

    def _evict_if_due(self, now_ns: int) -> None:
        """Those whose leases ended longest ago."""
        if self.shortage is None or now_ns < self.shortage[0]:
            return
        (at_ns, wanted), self.shortage = self.shortage, None
        idle = [key for key, each in self.objects.items() if each.complete and each.leased_until_ns <= at_ns]
        for key in sorted(idle, key=lambda key: self.objects[key].leased_until_ns):
            if wanted > 0:
                wanted -= len(self.objects[key].data)
                self.remove(key)

    def _roomiest(self) -> LentSegment | None:
        alive = [segment for segment in self.segments if segment.died_ns is None]
        return max(alive, key=lambda segment: segment.free_bytes, default=None)


@dataclass
class ReplicateConfig:
    """Every object has one replica here, wherever there is most room."""

    replica_num: int = 1
    preferred_segment: str = ""


class MooncakeDistributedStore:
    def __init__(self) -> None:
        self._host = this_host()
        self._master = self._host.process.world.shared(Master)
        self._segment = LentSegment(0)
        self._registered: dict[int, int] = {}  # sizes, by address

    def setup(self, hostname: str, metadata_server: str, segment_bytes: int, *_: object, **__: object) -> int:
        self._segment.free_bytes = segment_bytes
        self._master.segments.append(self._segment)
        self._host.process.at_exit[self] = lambda: setattr(self._segment, "died_ns", self._now_ns)
        return 0

    def close(self) -> int:
        self._segment.died_ns = self._now_ns - _CLIENT_TTL_NS  # it tells the master
        return 0

    def register_buffer(self, address: int, size: int) -> int:
        if address in self._registered:
            return _INVALID
        self._registered[address] = size
        self._host.register(address, size)
        return 0

    def unregister_buffer(self, address: int) -> int:
        return 0 if self._registered.pop(address, 0) else _INVALID

    def batch_is_exist(self, keys: Sequence[str]) -> list[int]:
        if library_call("batch_is_exist", "lookup", can_refuse=True):
            return [_RPC_FAILED] * len(keys)
        return [int(self._master.lease(key, self._now_ns) is not None) for key in keys]

    def remove_all(self, force: bool = False) -> int:
        if library_call("remove_all", "store", can_refuse=True):
            return _RPC_FAILED
        objects = self._master.objects.items()
        keys = [
            key for key, each in objects if each.complete and (force or each.leased_until_ns <= self._now_ns)
        ]
        for key in keys:
            self._master.remove(key)
        return len(keys)

    def batch_put_from_multi_buffers(
        self,
        keys: Sequence[str],
        addresses: Sequence[Sequence[int]],
        sizes: Sequence[Sequence[int]],
        *_: object,
    ) -> list[int]:
        """A key that is there already, even half written, is left alone and counts as a success."""
        if library_call("batch_put_from_multi_buffers", "store", can_refuse=True):
            return [_NO_ROOM] * len(keys)
        codes: dict[str, int] = {}
        writes: dict[str, tuple[StoredObject, Pieces]] = {}
        for key, at, lengths in zip(keys, addresses, sizes, strict=True):
            if not sum(lengths):
                codes[key] = _INVALID
            elif self._master.find(key, self._now_ns):
                codes[key] = 0
            elif not is_registered(self._registered, at, lengths):
                codes[key] = _TRANSFER_FAILED
            elif stored := self._master.reserve(key, sum(lengths), self._now_ns):
                self._host.register(ctypes.addressof(stored.data), sum(lengths), stored, shared=True)
                writes[key] = stored, (at, lengths)
            else:
                codes[key] = _NO_ROOM
                self._host.mark("store_full")
        for key, whole in self._copy(writes, write=True).items():
            codes[key], writes[key][0].complete = 0 if whole else _TRANSFER_FAILED, whole
            if not whole and self._master.objects.get(key) is writes[key][0]:
                self._master.remove(key)
        return [codes[key] for key in keys]

    def batch_get_into_multi_buffers(
        self, keys: Sequence[str], addresses: Sequence[Sequence[int]], sizes: Sequence[Sequence[int]]
    ) -> list[int]:
        """Gives each object's size. Of two buffers for one key only the last is filled, as in Mooncake."""
        blocks = [address for at in addresses for address in at]
        if library_call("batch_get_into_multi_buffers", "load", blocks, can_refuse=True):
            return [_RPC_FAILED] * len(keys)
        codes: dict[str, int] = {}
        reads: dict[str, tuple[StoredObject, Pieces]] = {}
        leased_until_ns = self._now_ns + _LEASE_NS
        for key, at, lengths in zip(keys, addresses, sizes, strict=True):
            if not (stored := self._master.lease(key, self._now_ns)):
                codes[key] = _NOT_READY if key in self._master.objects else _NOT_FOUND
            elif sum(lengths) < len(stored.data):
                codes[key] = _INVALID
            elif (
                sum(lengths) > len(stored.data)
                or stored.segment.died_ns is not None
                or not is_registered(self._registered, at, lengths)
            ):
                codes[key] = _TRANSFER_FAILED
            else:
                reads[key] = stored, (at, lengths)
        for key, whole in self._copy(reads, write=False).items():
            in_time = self._now_ns < leased_until_ns
            codes[key] = (
                _TRANSFER_FAILED if not whole else len(reads[key][0].data) if in_time else _LEASE_EXPIRED
            )
        for key, at in zip(keys, addresses, strict=True):
            if codes[key] == _LEASE_EXPIRED or (codes[key] < 0 and self._master.has_lost(key)):
                self._host.excuse("store-lost-object", at[:1])
        return [codes[key] for key in keys]

    def _copy(self, objects: dict[str, tuple[StoredObject, Pieces]], write: bool) -> dict[str, bool]:
        """Says which were copied whole. A batch that fails may have finished some."""
        mine = [address for _, (at, _) in objects.values() for address in at]
        sizes = [size for _, (_, lengths) in objects.values() for size in lengths]
        theirs = [
            address
            for stored, (_, lengths) in objects.values()
            for address in itertools.accumulate(lengths[:-1], initial=ctypes.addressof(stored.data))
        ]
        sources, targets = (mine, theirs) if write else (theirs, mine)
        batch = self._host.plan_copy(sources, targets, sizes).start()
        wait_until(lambda: batch.ok is not None)
        missed = [segment.target if write else segment.source for segment in batch.unsure()]
        return {
            key: not any(
                0 <= address - ctypes.addressof(stored.data) < len(stored.data) for address in missed
            )
            for key, (stored, _) in objects.items()
        }

    @property
    def _now_ns(self) -> int:
        return self._host.process.world.now_ns


@cache
def install_mooncake_store() -> None:
    """Call it before the engine imports `mooncake`."""
    provide(
        "mooncake.store", MooncakeDistributedStore=MooncakeDistributedStore, ReplicateConfig=ReplicateConfig
    )
