"""`leak`, for leases: one that falls silent ends in time, and its reader does not let it fall silent.

Both are judged on a clock that stops while one of the worker's timers is overdue, so a slow or paused
worker is not to blame. A message that was merely late is reported as a cause, for `causes` to weigh.
"""

import heapq

from msgspec import Struct

from cluster.protocol.commands import Command, Expired, LoadEnded, Send, SetTimer
from cluster.protocol.events import Event, Received, TimerFired
from cluster.protocol.ids import TransferId
from cluster.protocol.messages import (
    Abort,
    Anomaly,
    Heartbeat,
    Heartbeats,
    Outputs,
    PeerDied,
    Release,
    Released,
    Submit,
)
from cluster.protocol.recent import Recent
from cluster.protocol.results import Violation

# In lease times.
_OUTLIVED = 1.5  # by when a silent lease must have ended
_FULL_WAIT = 0.75  # a timeout may come this early, as leases are counted in ticks


class Renewal(Struct, frozen=True, gc=False):
    """The last sign of life of a lease."""

    request: int
    real_ns: int
    awake_ns: int


class LeaseCheck:
    def __init__(self, lease_ns: int) -> None:
        self._lease_ns = lease_ns
        self._real_ns = self._awake_ns = 0
        self._timers: list[int] = []  # when each is due
        self._granted: dict[TransferId, Renewal] = {}  # the longest silent first
        self._by_attempt: Recent[int, TransferId] = Recent()
        self._reading: dict[TransferId, Renewal] = {}  # leases that this worker must keep alive
        self._asking: dict[TransferId, Renewal] = {}  # by load: it has asked whether its lease held
        self._just_heard: dict[TransferId, Renewal] = {}  # in this turn, perhaps just after a timeout
        self._gave_up: Recent[TransferId, int] = Recent()  # leases and loads that timed out fairly

    def turn(self, now_ns: int) -> Violation | None:
        """Moves both clocks on, and looks at the lease that has been silent longest."""
        overdue_ns = max(0, now_ns - max(self._timers[0], self._real_ns)) if self._timers else 0
        self._awake_ns += now_ns - self._real_ns - overdue_ns
        self._real_ns = now_ns
        self._just_heard.clear()
        lease = next(iter(self._granted), None)
        if lease is None or self._awake_ns - self._granted[lease].awake_ns <= _OUTLIVED * self._lease_ns:
            return None
        request = self._granted.pop(lease).request
        message = f"lease {lease} of request {request} is still held, long after it fell silent"
        return Violation("leak", message, request, rule="lease-outlives-its-time")

    def event(self, event: Event) -> list[Anomaly]:
        """Returns the messages that came too late. One batch of heartbeats can be late for many leases."""
        if isinstance(event, TimerFired):
            heapq.heappop(self._timers)
        if not isinstance(event, Received):
            return []
        late: list[Anomaly | None] = []
        match event.message:
            case Heartbeat(lease):
                late = [self._renewed(lease)]
            case Heartbeats(leases):
                late = [self._renewed(lease) for lease in leases]
            case Release(lease):
                late = [self._heard_of(lease, self._granted)]
            case Abort(attempt) if attempt in self._by_attempt:
                late = [self._heard_of(self._by_attempt[attempt], self._granted)]
            case Released(load):
                late = [self._heard_of(load, self._asking)]
            case Submit(handoff=handoff) if handoff:
                self._reading[handoff.lease] = self._now(handoff.request)
            case PeerDied(peer):
                self._reading = {key: each for key, each in self._reading.items() if key.issuer != peer}
        return [anomaly for anomaly in late if anomaly]

    def command(self, command: Command) -> Violation | Anomaly | None:
        match command:
            case SetTimer(delay_ns):
                heapq.heappush(self._timers, self._real_ns + delay_ns)
            case Send(message=Outputs(outputs)):
                for output in outputs:
                    if output.handoff:
                        self._granted[output.handoff.lease] = self._now(output.handoff.request)
                        self._by_attempt.put(output.attempt, output.handoff.lease)
            case Send(message=Heartbeat(lease)):
                return self._spoke_for(lease, again=True)
            case Send(message=Heartbeats(leases)):
                return next(filter(None, [self._spoke_for(lease, again=True) for lease in leases]), None)
            case Send(message=Release(lease, load)) if lease in self._reading:
                if load:
                    self._asking[load] = self._now(self._reading[lease].request)
                return self._spoke_for(lease, again=False)
            case Expired(lease) if lease not in self._granted and lease not in self._just_heard:
                message = f"lease {lease} was released or revoked, yet came back only by timing out"
                return Violation("leak", message, rule="lease-outlives-its-release")
            case Expired(lease):
                return self._timed_out(lease, self._granted)
            case LoadEnded(load, ok=False):
                return self._timed_out(load, self._asking)
        return None

    def _renewed(self, lease: TransferId) -> Anomaly | None:
        held = self._granted.get(lease)
        late = self._heard_of(lease, self._granted)
        if held:  # it goes back in last, which keeps the order
            self._granted[lease] = self._now(held.request)
        return late

    def _spoke_for(self, lease: TransferId, again: bool) -> Violation | None:
        """This worker sends a heartbeat, after which it must speak `again`, or a release."""
        if (last := self._reading.pop(lease, None)) is None:
            return None
        if again:
            self._reading[lease] = self._now(last.request)
        if self._awake_ns - last.awake_ns <= self._lease_ns:
            return None
        text = f"request {last.request} sent lease {lease} no heartbeat for a whole lease time"
        return Violation("leak", text, last.request, rule="no-heartbeat")

    def _now(self, request: int) -> Renewal:
        return Renewal(request, self._real_ns, self._awake_ns)

    def _timed_out(self, what: TransferId, awaited: dict[TransferId, Renewal]) -> Anomaly | None:
        """Whoever gives up early cannot blame the message that comes afterwards."""
        renewal = awaited.pop(what, None)
        last = self._just_heard.get(what, renewal)
        if last and self._real_ns - last.real_ns >= _FULL_WAIT * self._lease_ns:
            self._gave_up.put(what, last.request)
        return self._heard_of(what, awaited) if what in self._just_heard else None

    def _heard_of(self, what: TransferId, awaited: dict[TransferId, Renewal]) -> Anomaly | None:
        """A message about a lease or a load has come. It is late if that has already timed out."""
        if what in awaited:
            self._just_heard.setdefault(what, awaited.pop(what))
        if what not in self._gave_up:
            return None
        return Anomaly("late", self._gave_up.pop(what), f"word of {what} comes after it has timed out")
