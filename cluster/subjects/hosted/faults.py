"""Holds a worker's faults on libraries and sockets until its engine makes a call that they fit."""

from collections.abc import Collection
from dataclasses import dataclass, field
from functools import partial

from cluster.protocol.faults import NAMED_CALLS
from cluster.protocol.ids import DRIVER
from cluster.protocol.messages import Fired, Strike
from cluster.protocol.outbox import Outbox
from cluster.standins.host import CallFault
from cluster.standins.world import World, wait_until


@dataclass(eq=False)
class ArmedFault:
    strike: Strike
    until_ns: int | None = None  # once it has struck: the end of its `for_ms`
    calls: set[str] = field(default_factory=set)  # that it has struck


class CallFaults:
    def __init__(self, world: World, out: Outbox, speed: float) -> None:
        """`speed` is that of the engine's clock, over the time that a fault's keys are in."""
        self._world, self._out, self._speed = world, out, speed
        self._armed: list[ArmedFault] = []
        self.refused_ns: int | None = None  # when a call of a hand-off was last refused

    def arm(self, strike: Strike) -> None:
        self._armed.append(ArmedFault(strike))

    def take(self, call: str, target: str, kinds: Collection[str]) -> CallFault | None:
        now_ns = self._world.now_ns
        self._armed = [each for each in self._armed if each.until_ns is None or now_ns < each.until_ns]
        for armed in self._armed:
            fault = armed.strike.fault
            aimed = fault.aim in (None, target) or (fault.aim == "any" and target not in NAMED_CALLS)
            if fault.kind not in kinds or not aimed:
                continue
            if armed.until_ns is None:
                armed.until_ns = now_ns + round(fault.window_ns * self._speed)
            if fault.refuses_hand_off(target):
                self.refused_ns = self._out.now_ns
            if call not in armed.calls:  # a poll may be struck thousands of times
                armed.calls.add(call)
                self._out.send(DRIVER, Fired(armed.strike.index, armed.strike.request, call, target))
            return CallFault(fault.kind, partial(self._wait, now_ns + round(fault.duration_ns * self._speed)))
        return None

    def _wait(self, until_ns: int) -> None:
        wait_until(None, (until_ns - self._world.now_ns) / 1e9, exact=True)
