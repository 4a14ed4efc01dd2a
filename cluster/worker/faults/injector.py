"""Stands between a runtime and a node, and lands each fault at its point: by a gate, never by luck."""

from collections import ChainMap
from collections.abc import Callable, Sequence

from msgspec.structs import replace

from cluster.protocol.commands import (
    Chunk,
    Command,
    Copy,
    Forward,
    Hold,
    Lane,
    LoadEnded,
    PeerWrite,
    Poll,
    Preempted,
    Send,
)
from cluster.protocol.config import Config
from cluster.protocol.events import ComputeDone, CopyDone, Event, Received, TimerFired
from cluster.protocol.faults import ARMED_KINDS, CALL_KINDS, WORKER_KINDS, When
from cluster.protocol.ids import DRIVER, Role
from cluster.protocol.messages import (
    Abort,
    Evict,
    Fail,
    Fired,
    Heartbeat,
    Outputs,
    PushDone,
    PushRequest,
    Release,
    Reset,
    Strike,
    Submit,
)
from cluster.protocol.recent import Recent
from cluster.subjects.registry import subject_for
from cluster.worker.faults.agenda import Agenda, Due
from cluster.worker.faults.pending import IndexedFault, PendingFaults
from cluster.worker.faults.transfers import TransferFaults


class FaultInjector:
    """The node gets a turn's events together. A fault ends the turn early only as it lands, since it must
    know whether its request is still live."""

    def __init__(
        self, config: Config, role: Role, handle: Callable[[int, Sequence[Event], int], list[Command]]
    ) -> None:
        self.dead = False  # killed: it only waits for the driver to end it
        self.rank_skews_ns: dict[int, int] = {}
        self._role, self._ranks, self._handle = role, config.ranks.of(role), handle
        self._stores = bool(config.offload.blocks)
        self._faults, self._on_standins = config.faults, subject_for(config).runs_on_standins
        self._agenda = Agenda()
        self._transfers = TransferFaults(config, self._agenda, self._deliver, self._land)
        self._live: dict[int, PendingFaults] = {}  # by attempt
        self._open: dict[int, PendingFaults] = {}  # by request, the latest one while it is live
        self._closed: Recent[int, PendingFaults] = Recent()
        self._latest = ChainMap(self._open, self._closed)
        self._pushes: dict[object, PendingFaults] = {}  # by the load that it writes
        self._steps: dict[int, list[tuple[PendingFaults, Chunk, bool]]] = {}
        self._turn: list[Event] = []  # what the node will get together
        self._now_ns = self._skew_ns = self._pauses = 0

    @property
    def busy(self) -> bool:
        return self.dead or self._agenda.timers > 0

    def handle(self, now_ns: int, events: Sequence[Event]) -> list[Command]:
        self._now_ns = now_ns
        for event in events:
            if isinstance(event, TimerFired) and isinstance(event.token, Due) and event.token.through_pause:
                self._event(event)
            else:
                self._agenda.inbox.append(event)
        while self._agenda.inbox and not self._pauses and not self.dead:
            self._event(self._agenda.inbox.popleft())
            if not self._agenda.inbox or self._pauses:
                self._end_turn()
        commands, self._agenda.commands = self._agenda.commands, []
        return commands

    def _deliver(self, *events: Event) -> None:
        self._turn += events

    def _end_turn(self) -> None:
        events, self._turn = self._turn, []
        if not events or self.dead:
            return
        for command in self._handle(self._now_ns, events, self._skew_ns):
            self._command(command)

    def _land(self, pending: PendingFaults, faults: list[IndexedFault]) -> None:
        self._deliver(*self._effects(pending, faults))

    def _reach_next(self, pending: PendingFaults, point: When) -> None:
        """For a point that the node itself reports: its faults come before any other event."""
        if faults := pending.reach(point):
            self._agenda.later(0, lambda: self._land(pending, faults))

    def _event(self, event: Event) -> None:
        match event:
            case ComputeDone(op) if op in self._steps:
                self._step_ended(event, self._steps.pop(op))
            case TimerFired(Due(action)):
                self._agenda.timers -= 1
                action()
            case CopyDone():
                self._transfers.copy_done(event)
            case Received(message=PushDone()):
                self._transfers.completed(event)
            case Received(message=Submit() | PushRequest() as message) if message.request.faults:
                self._arrived(event, message)
            case Received(message=Strike() as strike):
                self._struck(strike)
            case _:
                self._deliver(event)

    def _struck(self, strike: Strike) -> None:
        index, fault, pending = strike.index, strike.fault, self._latest.get(strike.request)
        if pending and fault.kind in ARMED_KINDS:
            pending.armed.add(index)
            return
        taken = pending.remove({index}) if pending else []
        if fault.kind in WORKER_KINDS:
            self._end_turn()
            self._deliver(*self._strike_worker(strike))
        elif pending:
            self._land(pending, taken)

    def _arrived(self, event: Received, message: Submit | PushRequest) -> None:
        request = message.request
        if request.id in self._open:  # its last attempt must end first
            self._end_turn()
        pending = self._live[request.attempt] = PendingFaults(request, list(request.faults))
        self._open[request.id] = pending
        if isinstance(message, PushRequest):
            pending.pushes_for, self._pushes[message.load] = event.sender, pending
            faults = pending.reach("handoff")
        elif message.handoff:
            pending.lease = message.handoff.lease
            self._transfers.owners.put(pending.lease, pending)
            faults = pending.reach("handoff")
        else:
            pending.lost_kv = bool(request.output)  # its worker died
            faults = pending.reach("queued")
        if any(fault.kind == "reject" for _, fault in faults):
            event = replace(event, message=replace(message, refuse=True))
            faults = [(n, f) for n, f in faults if f.kind == "reject" or f.kind in WORKER_KINDS]
        self._deliver(event, *self._effects(pending, faults))

    def _step_ended(self, done: ComputeDone, chunks: list[tuple[PendingFaults, Chunk, bool]]) -> None:
        """A fault lands after a chunk in mid-prompt, but before a result that could end the request."""
        before: list[Event] = []
        after: list[Event] = []
        for pending, chunk, recomputes in chunks:
            if not pending.live:
                continue
            request = pending.request
            if recomputes:
                before += self._effects(pending, pending.reach("recomputing"))
            if self._role != "prefill" and chunk.sample and chunk.start >= len(request.prompt):
                before += self._effects(pending, pending.reach("decode"))
                self._transfers.decoding(pending, self._stores)
            else:
                effects = self._effects(pending, pending.reach("prefill", last_chance=chunk.sample))
                (before if chunk.sample else after).extend(effects)
        self._deliver(*before, done, *after)

    def _effects(self, pending: PendingFaults, faults: list[IndexedFault]) -> list[Event]:
        """Fire these faults. Returns the events that the node must get for them."""
        events: list[Event] = []
        if faults:
            self._end_turn()
        for index, fault in faults:
            strike = Strike(index, fault, pending.request.id)
            if fault.kind in WORKER_KINDS:
                events += self._strike_worker(strike)
            elif fault.kind == "reject":
                self._agenda.fired(index, strike.request)
            elif pending.pushes_for:  # that worker answers to the client, and hears this before the push ends
                self._agenda.emit(Send(pending.pushes_for, strike))
            elif pending.live:
                self._agenda.fired(index, strike.request)
                attempt = pending.request.attempt
                order = Fail(attempt, fault.breaks_contract) if fault.kind == "error" else Abort(attempt)
                events.append(Received(DRIVER, order))
        return events

    def _strike_worker(self, strike: Strike) -> list[Event]:
        fault = strike.fault
        if self._role != "colocated" and fault.worker not in (None, self._role):
            self._agenda.emit(Send(DRIVER, strike))
            return []
        if (fault.rank or 0) >= self._ranks:
            return []
        if fault.kind in CALL_KINDS:  # the node says when it fires
            return [Received(DRIVER, strike)]
        self._agenda.fired(strike.index, strike.request)
        if fault.kind in ("evict", "reset"):
            return [Received(DRIVER, Evict() if fault.kind == "evict" else Reset(fault.preempt))]
        if fault.kind == "clock_skew" and self._on_standins:
            self._agenda.busy_for(-fault.duration_ns)  # a clock that is set back puts off its timeouts
            return [Received(DRIVER, strike)]
        if fault.kind == "kill":
            self.dead = True
        elif fault.kind == "clock_skew" and fault.rank:  # the scheduler shares rank 0's clock
            self.rank_skews_ns[fault.rank] = fault.duration_ns
        elif fault.kind == "clock_skew":
            self._skew_ns = fault.duration_ns
        elif fault.kind == "pause":
            self._pauses += 1
            self._agenda.later(fault.duration_ns, self._resume, through_pause=True)
        else:
            lane: Lane = "transfer" if fault.aim == "transfer" else "compute"
            self._agenda.emit(Hold(lane, fault.duration_ns, fault.rank))
        return []

    def _resume(self) -> None:
        self._pauses -= 1

    def _command(self, command: Command) -> None:
        match command:
            case Forward() if self._live:
                self._agenda.emit(self._note_step(command))
            case Copy(op=None) if self._transfers.fails_with_link(command):
                pass
            case Send(message=Fired(index)):
                fault = self._faults[index]
                self._agenda.busy_for(fault.window_ns + fault.duration_ns * fault.kind.endswith("_delay"))
                self._agenda.emit(command)
            case Copy(op=None, request=request) if request in self._latest:
                self._transfers.copy(self._latest[request], command)
            case Preempted(attempt) if pending := self._live.get(attempt):
                pending.lost_kv = True
                self._reach_next(pending, "preempted")
                self._agenda.emit(command)
            case LoadEnded(load, ok) if (pending := self._transfers.owners.get(load)) and pending.live:
                pending.lost_kv |= not ok
                self._reach_next(pending, "loaded")
            case PeerWrite(copy) if (pending := self._latest.get(copy.request)) and pending.live:
                self._reach_next(pending, "loading")
            case Poll(transfer):
                self._transfers.poll(transfer)
            case Send(message=Heartbeat(lease) | Release(lease, resend=False)) if (
                lease in self._transfers.owners
            ):
                pending = self._transfers.owners[lease]
                beat = isinstance(command.message, Heartbeat)
                self._transfers.tamper(
                    pending, "heartbeat" if beat else "release", lambda: self._agenda.emit(command)
                )
            case _:
                self._observe(command)
                self._agenda.emit(command)

    def _observe(self, command: Command) -> None:
        match command:
            case Send(message=Outputs(outputs)):
                for output in outputs:
                    if output.handoff and output.handoff.early and output.attempt in self._live:
                        self._live[output.attempt].pushes_for = DRIVER  # which passes its faults on
                    elif output.finish and output.attempt in self._live:
                        self._ended(self._live[output.attempt])
            case Send(message=PushRequest(load=load, request=request)) if request.attempt in self._live:
                self._live[request.attempt].advance("loading")
                self._transfers.owners.put(load, self._live[request.attempt])
            case Send(message=PushDone(load=load)) if load in self._pushes:
                self._ended(self._pushes.pop(load))

    def _ended(self, pending: PendingFaults) -> None:
        pending.live = False
        del self._live[pending.request.attempt]
        if self._open.get(pending.request.id) is pending:
            self._closed.put(pending.request.id, self._open.pop(pending.request.id))
        self._transfers.flush(pending)

    def _note_step(self, step: Forward) -> Forward:
        chunks, watched = list(step.chunks), []
        for place, chunk in enumerate(chunks):
            if pending := self._live.get(chunk.request.attempt):
                watched.append((pending, chunk, pending.lost_kv))
                pending.lost_kv = False
                if self._role != "prefill" and chunk.start >= len(chunk.request.prompt):
                    while indexed := pending.take_armed(("corrupt",), ranks=range(self._ranks)):
                        self._agenda.fired(indexed[0], pending.request.id)
                        chunks[place] = replace(chunk, corrupt=True, corrupt_rank=indexed[1].rank)
        if watched:
            self._steps[step.op] = watched
        return replace(step, chunks=tuple(chunks))
