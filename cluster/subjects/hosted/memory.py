"""Turns addresses into workers and blocks. All simulated workers share one address space."""

import gc
import sys
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from cluster.protocol.ids import Address, Memory
from cluster.standins.device.regions import Region
from cluster.standins.errors import EngineFault
from cluster.standins.host import Segment


class IllegalAddress(EngineFault):
    """A device would fault here. In the simulator the copy would damage kvrig itself."""


class HostBuffer(NamedTuple):
    owner: Address | None  # None: a server's, which each worker sees as its own offload tier
    address: int
    size: int
    keep: object  # so that the address is not used again in this run


class Location(NamedTuple):
    memory: Memory
    block: int | None  # None in host memory
    layers: int  # as a bit mask
    room: int  # bytes to the end of this piece of the page, or of the buffer
    rank: int = 0  # whose part of the pool it is in
    place: int = 0  # in its page, whose pieces lie far apart by this count


class AddressMap:
    def __init__(self) -> None:
        self._regions: list[tuple[Memory, Region]] = []
        self._buffers: dict[tuple[int, int], HostBuffer] = {}  # by address and size
        self._slots: dict[int, int] = {}

    def add_pool(self, owner: Address, regions: Sequence[Region]) -> None:
        """The owner keeps the memory alive until the run ends."""
        self._regions += [(Memory(owner), region) for region in regions]

    def add_buffer(self, owner: Address | None, address: int, size: int, keep: object = None) -> None:
        old = self._buffers.pop((address, size), None)
        self._buffers[address, size] = HostBuffer(
            owner, address, size, old and old.keep if keep is None else keep
        )

    def slot(self, address: int) -> int:
        """Numbers host memory in the order of first use, since addresses differ from run to run."""
        return self._slots.setdefault(address, len(self._slots))

    def split(self, me: Address, whole: Segment) -> Iterator[tuple[Segment, Location, Location]]:
        """Cuts a copy wherever either end crosses into another page."""
        source, target, left = whole
        while left > 0:
            read, written = self.locate(me, source), self.locate(me, target)
            size = min(left, read.room, written.room)
            yield Segment(source, target, size), read, written
            source, target, left = source + size, target + size, left - size

    def locate(self, me: Address, address: int) -> Location:
        for number, (memory, region) in enumerate(self._regions):
            page, offset = divmod(address - region.address, region.stride_bytes)
            if 0 <= page < region.pages and offset < region.page_bytes:
                block = region.first_block + page
                room, place = region.page_bytes - offset, number << 40 | offset
                return Location(memory, block, 1 << region.layer, room, region.rank, place)
        buffer = self._buffer_at(address) or self._find_tensor(me, address)
        return Location(Memory(buffer.owner or me, "host"), None, 0, buffer.address + buffer.size - address)

    def _buffer_at(self, address: int) -> HostBuffer | None:
        return next(
            (each for each in reversed(self._buffers.values()) if 0 <= address - each.address < each.size),
            None,
        )

    def _find_tensor(self, me: Address, address: int) -> HostBuffer:
        """A device can copy to any tensor, so nothing announces the ones that a connector uses."""
        kind = getattr(sys.modules.get("torch"), "Tensor", None)
        tensor: Any
        for tensor in reversed(gc.get_objects()):
            if type(tensor) is kind and tensor.is_cpu and not tensor.is_sparse:
                storage = tensor.untyped_storage()
                if 0 <= address - storage.data_ptr() < storage.nbytes():
                    self.add_buffer(me, storage.data_ptr(), storage.nbytes(), keep=tensor)
                    return self._buffers[storage.data_ptr(), storage.nbytes()]
        if gc.get_freeze_count():  # that hides the tensors which a module made when it was imported
            gc.unfreeze()
            try:
                return self._find_tensor(me, address)
            finally:
                gc.freeze()
        raise IllegalAddress("a copy touches an address that is in no KV cache and no buffer")
