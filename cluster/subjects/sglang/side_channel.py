"""Carries two of SGLang's ZeroMQ messages as kvrig's own, so that faults can strike them.

A transfer's outcome is the `completion`, and a decode worker's abort is the `release`.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from cluster.protocol.messages import Message, PushDone
from cluster.protocol.outbox import Outbox
from cluster.standins.world import this_thread
from cluster.subjects.hosted.host import ReleasePacket
from cluster.subjects.sglang.frontend import RoutedRequest

Delivery = Callable[[], None]


class TransferOutcome(PushDone, frozen=True, kw_only=True):
    attempt: int
    deliver: Delivery


class SideChannel:
    def __init__(self, out: Outbox) -> None:
        self._out = out
        self._labels: dict[int, tuple[RoutedRequest, bool | None]] = {}  # by the thread that is sending

    @contextmanager
    def sending(self, routed: RoutedRequest, ok: bool | None) -> Iterator[None]:
        """`ok` is the outcome, or None for an abort."""
        thread = this_thread().ident
        self._labels[thread] = routed, ok
        try:
            yield
        finally:
            del self._labels[thread]

    def carry(self, deliver: Delivery) -> None:
        routed, ok = self._labels.get(this_thread().ident, (None, None))
        if routed is None or routed.peer is None or routed.load is None:
            deliver()
            return
        message: Message
        if ok is None:
            message = ReleasePacket(routed.load, deliver=deliver)
        else:
            routed.reported = True
            attempt = routed.request.attempt
            message = TransferOutcome(
                load=routed.load, ok=ok, attempt=attempt, deliver=deliver, **routed.admission
            )
        self._out.send(routed.peer, message)
