"""Faults on copies and messages: failed, paused, lost, late and repeated."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from cluster.protocol.commands import EVERY_RANK, Copy
from cluster.protocol.config import Config
from cluster.protocol.events import CopyDone, Event, Received
from cluster.protocol.faults import Fault, Target
from cluster.protocol.ids import TransferId
from cluster.protocol.messages import PushDone
from cluster.protocol.recent import Recent
from cluster.subjects.registry import contract_for
from cluster.worker.faults.agenda import Agenda
from cluster.worker.faults.pending import IndexedFault, PendingFaults

# A stall holds the lane itself, a clock's offset is no duration, and the others make something else late.
_HOLD_NO_COPY = ("stall", "clock_skew", "library_delay", "socket_delay")


@dataclass
class HalvedCopy:
    """A copy issued in two halves, so that a fault can land while its bytes are partly copied."""

    copy: Copy
    half: int
    gated: bool  # it is a load or push, so its middle is the `loading` point
    resumed: bool = False


class TransferFaults:
    def __init__(
        self,
        config: Config,
        agenda: Agenda,
        deliver: Callable[[Event], None],
        land: Callable[[PendingFaults, list[IndexedFault]], None],
    ) -> None:
        """`deliver` gives the node an event, and `land` fires the faults whose point is a copy's middle."""
        self._agenda, self._deliver, self._land = agenda, deliver, land
        self._has_ranks = config.has_ranks and contract_for(config).ranks_share_operations
        self._ranks = {name: config.ranks.of(role) for name, role in config.workers.roles().items()}
        self.owners: Recent[TransferId, PendingFaults] = Recent()  # by load, store or lease
        self._splits: dict[TransferId, HalvedCopy] = {}
        self._withheld: dict[TransferId, CopyDone] = {}
        self._last_completion: Recent[PendingFaults, Event] = Recent()
        self._outages: list[IndexedFault] = []  # each `transfer_fail` whose `for_ms` is running

    def fails_with_link(self, copy: Copy) -> bool:
        """Fails a copy between two workers at its start, if the link is down."""
        ranks = (None, *self._receivers(copy))
        outages = [(index, fault) for index, fault in self._outages if fault.rank in ranks]
        if not outages or copy.source.owner == copy.target.owner:
            return False
        self._agenda.fired(outages[0][0], copy.request)
        self._fail_at_once(copy, outages[0][1])
        return True

    def copy(self, pending: PendingFaults, copy: Copy) -> None:
        self.owners.put(copy.transfer, pending)
        if pending.lease:  # a long queue may have pushed it out
            self.owners.put(pending.lease, pending)
        gated = copy.target.tier == "pool"
        if gated and (failure := self._failure(pending, copy)):  # armed before it began: it fails at once
            self._fail_at_once(copy, failure)
            return
        if gated:
            pending.advance("loading")
        if any(
            fault.kind == "transfer_fail" or (gated and fault.point == "loading")
            for _, fault in pending.faults
        ):
            half = (len(copy.source_blocks) + 1) // 2
            self._splits[copy.transfer] = HalvedCopy(copy, half, gated)
            copy = _part(copy, slice(half))
        self._agenda.emit(copy)

    def copy_done(self, done: CopyDone) -> None:
        split, pending = self._splits.pop(done.transfer, None), self.owners.get(done.transfer)
        if split and split.resumed:
            done = replace(done, copied=split.half + done.copied)
        elif split and done.ok:
            self._midway(split, pending, done)
            return
        self.completed(done)

    def completed(self, event: CopyDone | Received) -> None:
        """A receive or send completion is on its way to the node."""
        completion = event if isinstance(event, CopyDone) else event.message
        assert isinstance(completion, CopyDone | PushDone)
        pending = self.owners.get(
            completion.transfer if isinstance(completion, CopyDone) else completion.load
        )
        if pending is None or completion.resend:
            self._deliver(event)
            return
        self._last_completion.put(pending, event)
        if isinstance(event, CopyDone):
            self._withheld[event.transfer] = event
        self.tamper(pending, "completion", lambda: self._let_through(event))

    def _let_through(self, event: CopyDone | Received) -> None:
        if isinstance(event, CopyDone):
            self._withheld.pop(event.transfer, None)
        self._deliver(event)

    def poll(self, transfer: TransferId) -> None:
        """A runtime loses no completion, so only one withheld here needs to be repeated."""
        if done := self._withheld.pop(transfer, None):
            self._agenda.later(0, lambda: self._deliver(replace(done, resend=True)))

    def tamper(self, pending: PendingFaults, target: Target, deliver: Callable[[], None]) -> None:
        """Deliver a message as the request's faults have it."""
        if target == "heartbeat" and pending.mute:
            return
        pending.repeat[target] = deliver
        indexed = pending.take_armed(("duplicate", "delay", "drop"), target)
        if indexed is None:
            late = pending.live and pending.take(
                lambda f: (f.kind, f.point, f.aim) == ("delay", "decode", target)
            )
            if late:
                self._agenda.fired(late[0][0], pending.request.id)
                pending.late.append(deliver)
            else:
                deliver()
            return
        fault = indexed[1]
        self._agenda.fired(indexed[0], pending.request.id)
        if fault.kind == "duplicate":
            deliver()
        if fault.kind == "drop":
            pending.mute |= target == "heartbeat"  # one lost heartbeat does nothing, so all the rest go too
        else:
            self._agenda.later(fault.duration_ns, deliver)

    def decoding(self, pending: PendingFaults, stores: bool) -> None:
        """Its hand-off is over, so what lands now is late: a held message, a repeat, a failure report."""
        self.flush(pending)
        for target, again in pending.repeat.items():
            if indexed := pending.take_armed(("duplicate",), target):
                self._agenda.fired(indexed[0], pending.request.id)
                self._agenda.later(0, again)
        last = self._last_completion.get(pending)
        if last and not stores:
            for indexed in pending.take(
                lambda fault: (fault.kind, fault.point) == ("transfer_fail", "decode")
            ):
                self._agenda.fired(indexed[0], pending.request.id)
                self._agenda.later(0, lambda: self._deliver(_as_failure(last)))

    def flush(self, pending: PendingFaults) -> None:
        while pending.late:
            self._agenda.later(0, pending.late.pop())

    def _failure(self, pending: PendingFaults, copy: Copy) -> Fault | None:
        """Fire the `transfer_fail` that is armed for this copy, if there is one."""
        indexed = pending.take_armed(("transfer_fail",), ranks=self._receivers(copy))
        if indexed is None:
            return None
        self._agenda.fired(indexed[0], pending.request.id)
        if indexed[1].for_ms:
            self._outages.append(indexed)
            self._agenda.later(indexed[1].window_ns, lambda: self._outages.remove(indexed))
        return indexed[1]

    def _receivers(self, copy: Copy) -> Sequence[int]:
        return copy.ranks[1:] if copy.ranks else range(self._ranks.get(copy.target.owner.name, 1))

    def _fail_at_once(self, copy: Copy, fault: Fault) -> None:
        if self._has_ranks:
            self._agenda.emit(_failing(copy, fault))
        else:
            self._agenda.later(0, lambda: self.completed(CopyDone(copy.transfer, False, 0)))

    def _midway(self, split: HalvedCopy, pending: PendingFaults | None, done: CopyDone) -> None:
        failure = self._failure(pending, split.copy) if pending else None

        def go_on() -> None:
            if failure and not self._has_ranks:  # the last page that it reached is in doubt
                self.completed(replace(done, ok=False, copied=max(0, split.half - 1)))
            elif split.half == len(split.copy.source_blocks) and not failure:
                self.completed(done)
            else:
                split.resumed = True
                self._splits[done.transfer] = split
                rest = _part(split.copy, slice(split.half, None))
                self._agenda.emit(_failing(rest, failure) if failure else rest)

        faults = pending.reach("loading") if pending and split.gated else []
        if pending and faults:
            self._land(pending, faults)
        held_ns = [fault.duration_ns for _, fault in faults if fault.kind not in _HOLD_NO_COPY]
        self._agenda.later(max(held_ns, default=0), go_on)


def _part(copy: Copy, pages: slice) -> Copy:
    return replace(copy, source_blocks=copy.source_blocks[pages], target_blocks=copy.target_blocks[pages])


def _failing(copy: Copy, fault: Fault) -> Copy:
    """With ranks it is their parts that fail, each by itself, while the others go on."""
    return replace(copy, fails_on=EVERY_RANK if fault.rank is None else fault.rank)


def _as_failure(event: Event) -> Event:
    if isinstance(event, Received):
        return replace(event, message=replace(event.message, ok=False))
    return replace(event, ok=False, copied=0)
