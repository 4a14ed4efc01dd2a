"""What the notifications of vLLM's NIXL connectors mean, so that faults can strike them."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from cluster.protocol.ids import TransferId
from cluster.protocol.messages import Message
from cluster.standins.host import Deliver
from cluster.subjects.hosted.host import HeartbeatPacket, Packet, ReleasePacket

HEARTBEAT = b"HB:"


class SortedSet(set[Any]):
    def __iter__(self) -> Iterator[Any]:
        return iter(sorted(super().__iter__()))


def order_heartbeats(connector: Any) -> None:
    """From 0.35 a set of strings decides which prefill worker hears first, and so would the hash seed."""
    scheduler = getattr(connector, "connector_scheduler", None)
    if scheduler and hasattr(scheduler, "_new_heartbeat_reqs"):
        scheduler._new_heartbeat_reqs = SortedSet()


def packets(text: bytes, deliver: Deliver, leases: Mapping[str, TransferId]) -> Iterator[Message]:
    """A heartbeat goes as one message for each request, so that a fault strikes only its own."""
    if text.startswith(HEARTBEAT):
        for name in sorted(text.removeprefix(HEARTBEAT).split(b",")):
            one, lease = partial(deliver, HEARTBEAT + name), leases.get(name.decode())
            yield HeartbeatPacket(lease, deliver=one) if lease else Packet(one)
    elif lease := leases.get(text.rpartition(b":")[0].decode(errors="replace")):
        yield ReleasePacket(lease, deliver=partial(deliver, text))
    else:
        yield Packet(partial(deliver, text))
