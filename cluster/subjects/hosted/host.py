"""The simulator as the stand-ins' host: their copies become commands, and their messages the network's."""

import sys
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, Protocol, cast

from cluster.protocol.ids import DRIVER, Address
from cluster.protocol.messages import Excuse, ExcuseReason, Heartbeat, Message, Release
from cluster.protocol.outbox import Outbox
from cluster.standins.device.streams import Streams
from cluster.standins.host import BatchCopy, CallFault, Deliver, Host, is_starting
from cluster.standins.world import World
from cluster.subjects.hosted.copies import Copies, CopyObserver
from cluster.subjects.hosted.faults import CallFaults
from cluster.subjects.hosted.lanes import CopyOwner, Lanes
from cluster.subjects.hosted.memory import AddressMap


class Packet(Message, frozen=True):
    """What a stand-in sends to its like on another worker."""

    deliver: Callable[[], None]


class ReleasePacket(Release, frozen=True, kw_only=True):
    """A packet that faults aimed at `release` can strike."""

    deliver: Callable[[], None]


class HeartbeatPacket(Heartbeat, frozen=True, kw_only=True):
    """A packet that faults aimed at `heartbeat` can strike."""

    deliver: Callable[[], None]


class Carrier(CopyObserver, Protocol):
    speed: float  # of its engine's clock

    def carry(self, to: Address, channel: str, message: bytes, deliver: Deliver) -> None:
        """Only the engine's adapter can tell what a message means, and so which faults may strike it."""

    def copy_failed(self, addresses: Sequence[int]) -> Iterable[CopyOwner]:
        """A library has failed a copy into these addresses. Gives the attempts that it was for."""


class SimHost(Host):
    def __init__(self, world: World, lanes: Lanes, out: Outbox, node: Carrier) -> None:
        super().__init__(world.process(str(out.me)))
        self.out, self.lanes, self._node = out, lanes, node
        self.memory = world.shared(AddressMap)
        self.copies = Copies(self.memory, lanes, out, node)
        self.streams = Streams(self)
        self.faults = CallFaults(world, out, node.speed)

    def plan_copy(self, sources: Sequence[int], targets: Sequence[int], sizes: Sequence[int]) -> BatchCopy:
        return self.copies.plan(sources, targets, sizes)

    def end_of_kernels(self) -> Callable[[], bool]:
        lanes, last = self.lanes, self.lanes.issued
        return lambda: lanes.computed >= last

    def send(self, peer: Host, channel: str, message: bytes, deliver: Deliver) -> None:
        assert isinstance(peer, SimHost)
        self._node.carry(peer.out.me, channel, message, deliver)

    def fault_for(self, call: str, target: str, kinds: Collection[str]) -> CallFault | None:
        return self.faults.take(call, target, kinds)

    def register(self, address: int, size: int, keep: object = None, shared: bool = False) -> None:
        self.memory.add_buffer(None if shared else self.out.me, address, size, keep)

    def mark(self, branch: str) -> None:
        self.out.mark(branch)

    def reached_outside(self, what: str) -> None:
        if not is_starting() and not _is_importing():  # building and importing are done once
            self.out.counters[f"unrepeatable.{what}"] += 1

    def excuse(self, reason: str, addresses: Sequence[int]) -> None:
        for request in dict.fromkeys(owner.request.id for owner in self._node.copy_failed(addresses)):
            self.out.send(DRIVER, Excuse(cast(ExcuseReason, reason), request))


def _is_importing() -> bool:
    frame: Any = sys._getframe()
    while frame and not frame.f_code.co_filename.startswith("<frozen importlib"):
        frame = frame.f_back
    return frame is not None
