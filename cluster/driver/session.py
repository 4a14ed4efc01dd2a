"""A whole run, as both runtimes drive it: arrivals, dispatch and the referee, until all is at rest."""

from collections import Counter
from collections.abc import Sequence

from msgspec.structs import replace

from cluster.check.explain import explained
from cluster.driver.arrivals import Arrivals
from cluster.driver.dispatch import Dispatcher
from cluster.driver.kv_owner import with_kv_owner
from cluster.driver.probes import Probes
from cluster.driver.referee import Referee
from cluster.driver.replies import Replies, as_sent
from cluster.driver.router import Router
from cluster.parts import parts_for
from cluster.protocol.commands import Command, Restart, Send, SetTimer
from cluster.protocol.config import Config
from cluster.protocol.events import (
    ClientAbort,
    ClientSubmit,
    Drain,
    Event,
    HeldUp,
    Received,
    TimerFired,
    WorkerLost,
    WorkerReady,
)
from cluster.protocol.faults import WORKER_KINDS
from cluster.protocol.ids import DRIVER, Address
from cluster.protocol.layout import Layout
from cluster.protocol.messages import Fired, Message, Outputs, PrefillFailed, Report, Strike, Submit
from cluster.protocol.results import FiredFault, RankInfo, RequestRecord, RunResult, Violation, WorkerInfo
from cluster.protocol.workload import WorkItem
from cluster.subjects.registry import subject_for

PROBE_NOW = TimerFired("now")
"""From a runtime whose clock hardly moves, so that workers that spin in no time are still looked at."""

_ARRIVAL, _PROBE, _REST = "arrival", "probe", "rest"
_PROBE_NS = 1_000_000_000
_FIRST_REST_NS = 5_000_000


class Session:
    """Given no items, it serves requests from outside until `Drain`."""

    def __init__(self, config: Config, layout: Layout, items: Sequence[WorkItem] | None) -> None:
        self.done = False
        self.items = items or []
        self.fired: list[FiredFault] = []
        self._config = config
        self._serving = items is None
        self._arrivals = Arrivals(config.workload, self.items)
        self._replies = Replies(self.items)
        parts = parts_for(config)
        self._dispatcher = parts[Dispatcher](config, layout, parts[Router])
        self._referee = Referee(config, subject_for(config).max_context(config, layout))
        self._probes = Probes()
        self._restarting: set[Address] = set()
        self._timers: set[str] = set()
        self._timed_pass = -1  # the latest whose timed faults have their timers
        # No message between workers can slip past two rounds that lie this far apart.
        self._least_rest_ns = round(sum(delay.ms for delay in config.cost.delays) * 1e6)
        self._rest_ns = _FIRST_REST_NS
        self._at_rest_since_ns: int | None = None  # when the first of the clean rounds in a row ended
        self._stopping = False

    @property
    def records(self) -> Sequence[RequestRecord]:
        """In the order they began."""
        return self._dispatcher.records

    @property
    def violations(self) -> Sequence[Violation]:
        return self._referee.violations

    @property
    def misread(self) -> set[int]:
        """The requests that read wrong KV."""
        return self._referee.misread

    @property
    def stopped(self) -> bool:
        """By a violation."""
        return self._referee.stopped

    @property
    def reports(self) -> dict[str, Report]:
        """From the workers that have answered the latest probe."""
        return self._probes.reports

    def handle(self, now_ns: int, *events: Event) -> list[Command]:
        dispatcher = self._dispatcher
        dispatcher.now_ns = now_ns
        commands: list[Command] = []
        for event in events:
            # What a worker said before it died may still come after its requests were retried.
            if not isinstance(event, Received) or dispatcher.up.get(event.sender.name) == event.sender:
                self._referee.event(event, now_ns)
                self._event(event, now_ns)
            if not self._referee.stopped:
                self._send_arrivals(now_ns)
            for command in dispatcher.commands:
                if isinstance(command, Send) and isinstance(command.message, Submit):
                    self._referee.submitted(command.to, command.message, now_ns)
            commands += dispatcher.commands
            dispatcher.commands.clear()
        self._supervise(now_ns)
        commands += dispatcher.commands
        dispatcher.commands.clear()
        return commands

    def held_up(self, late: HeldUp) -> None:
        self._referee.causes.held_up(late, len(self.items))

    def open_by_worker(self) -> Counter[str]:
        """How many open requests each worker has been sent."""
        return Counter(flight.worker.name for flight in self._dispatcher.flights.values() if flight.worker)

    def progress(self) -> tuple[int, int]:
        begun = len(self._dispatcher.records)
        return begun - len(self._dispatcher.flights), max(begun, self._arrivals.total)

    def result(self, stopped: str | None = None) -> RunResult:
        ended, total = self.progress()
        explain, counters = subject_for(self._config).explain, self._probes.counters
        violations = [explained(found, self.reports, self._dispatcher.records) for found in self.violations]
        violations = [with_kv_owner(found, self._dispatcher.records, self.items) for found in violations]
        proxy = subject_for(self._config).note_on_proxy(self._config) if violations else ""
        return RunResult(
            records=sorted(self._dispatcher.records, key=lambda record: record.request),
            violations=[
                replace(found, note=f"{explain(found, counters)} {proxy}".strip()) for found in violations
            ],
            faults=self.fired,
            counters=Counter({**counters, **self._referee.causes.excused}),
            workers=[
                WorkerInfo(name, role, ranks=(RankInfo(),) * self._config.ranks.of(role))
                for name, role in self._config.workers.roles().items()
            ],
            busy_ns=dict(self._probes.busy_ns),
            spans=self._probes.spans,
            warnings=self._referee.causes.warnings,
            stopped=stopped or ("violation" if self._referee.stopped and ended < total else None),
        )

    def _event(self, event: Event, now_ns: int) -> None:
        dispatcher = self._dispatcher
        match event:
            case Received(sender, message):
                self._message(sender, message, now_ns)
            case TimerFired(str(name)):
                self._timers.discard(name)
                if name != _ARRIVAL and not self._probes.open:
                    dispatcher.commands += self._probes.begin(dispatcher.up.values(), now_ns)
            case TimerFired((int(index), number)) if number == self._timed_pass and not self._stopping:
                self._timed_fault(index, now_ns)
            case WorkerLost(worker):
                self._probes.lost(worker)
                if self._referee.stopped:
                    dispatcher.up.pop(worker.name, None)
                else:
                    dispatcher.lost(worker)
                    self._restart(worker)
            case WorkerReady(worker):
                dispatcher.ready(worker)
            case ClientSubmit(request, item, arrival_ns):
                dispatcher.begin(
                    item, _record(request, request, 0, item, arrival_ns or now_ns), streamed=True
                )
            case ClientAbort(request, stop_string):
                dispatcher.cancel(request, stop_string)
            case Drain():
                self._serving = False

    def _message(self, sender: Address, message: Message, now_ns: int) -> None:
        match message:
            case Outputs(outputs):
                for output in outputs:
                    self._dispatcher.output(output)
            case Report():
                if self._probes.heard(sender, message):
                    self._referee.answered(sender, self._probes.asked_ns, now_ns)
            case PrefillFailed(attempt):
                self._dispatcher.prefill_failed(attempt)
            case Strike():
                self._dispatcher.strike(message)
            case Fired(index, request):
                self._note_fired(index, request, sender, now_ns)
                self._dispatcher.fired(index, request)
                if self._config.faults[index].kind == "kill":
                    self._restart(sender, self._config.faults[index].rank or 0)

    def _note_fired(self, index: int, request: int, where: Address, now_ns: int) -> None:
        fault = self._config.faults[index]
        self.fired.append(FiredFault(index, fault.kind, fault.point, request, where.name, now_ns))

    def _timed_fault(self, index: int, now_ns: int) -> None:
        fault, dispatcher = self._config.faults[index], self._dispatcher
        flights = [flight for flight in dispatcher.flights.values() if index in flight.faults]
        if fault.kind in WORKER_KINDS and fault.rate is None:  # once, whether or not a request is there
            flights = [flight for flight in flights if flight.worker and fault.request is not None]
            if not flights:
                request = self._timed_pass * len(self.items) + (fault.request or 0)
                dispatcher.strike(Strike(index, fault, request))
        for flight in flights:
            if fault.kind != "abort":
                dispatcher.strike_now(flight, index)
            elif not flight.fate:  # the client hangs up, so this can cross the request's last token
                self._note_fired(index, flight.record.request, DRIVER, now_ns)
                self._referee.event(ClientAbort(flight.record.request), now_ns)
                dispatcher.cancel(flight.record.request)

    def _send_arrivals(self, now_ns: int) -> None:
        while self._dispatcher.just_ended:
            delays_ns = self._arrivals.ended(self._dispatcher.just_ended.pop().index, now_ns)
            self._dispatcher.commands += [SetTimer(delay_ns, _ARRIVAL) for delay_ns in delays_ns if delay_ns]
        for number, index, at_ns in self._arrivals.due(now_ns, len(self._dispatcher.flights)):
            for each in index, *self.items[index].other_choices:
                item = self.items[each]
                record = _record(number * len(self.items) + each, each, number, item, at_ns)
                self._replies.fill_in(record, item)
                self._dispatcher.begin(as_sent(item, record), record)
        if self._timed_pass < self._arrivals.pass_number:
            self._timed_pass = self._arrivals.pass_number
            self._set_fault_timers(now_ns)
        if _ARRIVAL not in self._timers and (next_ns := self._arrivals.next_ns) is not None:
            self._set_timer(_ARRIVAL, next_ns - now_ns)

    def _set_fault_timers(self, now_ns: int) -> None:
        for index, fault in enumerate(self._config.faults):
            if fault.at_ms is not None:
                delay_ns = max(0, self._arrivals.began_ns + round(fault.at_ms * 1e6) - now_ns)
                self._dispatcher.commands.append(SetTimer(delay_ns, (index, self._timed_pass)))

    def _supervise(self, now_ns: int) -> None:
        """Probe while requests are open. Then wait for rest, which takes two clean rounds in a row: a
        message between workers can slip past one."""
        referee, probes, flights = self._referee, self._probes, self._dispatcher.flights
        over = not flights and not self._serving and len(self._dispatcher.records) >= self._arrivals.total
        if probes.close():
            self._judge_round(now_ns, over)
        if self.done or self._stopping:
            return
        if referee.stopped:  # one last round, for the counters
            self._stopping = True
            self._dispatcher.commands += probes.begin(self._dispatcher.up.values(), now_ns, explain=True)
            self.done = probes.close()
        elif over and not probes.open and _REST not in self._timers:
            self._set_timer(_REST, self._least_rest_ns + self._rest_ns)
            self._rest_ns = min(2 * self._rest_ns, _PROBE_NS)
        elif flights:
            self._set_timer(_PROBE, _PROBE_NS)

    def _judge_round(self, now_ns: int, over: bool) -> None:
        """Every worker has reported. `over` says that no request is open or yet to come."""
        referee, reports, asked_ns = self._referee, self._probes.reports, self._probes.asked_ns
        if self._stopping:
            self.done = True
        elif referee.down or len(reports) < len(self._dispatcher.up):
            self._at_rest_since_ns = None
        elif self._dispatcher.flights:
            referee.check_progress(asked_ns, now_ns, reports, self._dispatcher.open_tokens)
        elif over:
            if not referee.at_rest(asked_ns, now_ns, reports):
                self._at_rest_since_ns = None
            elif self._at_rest_since_ns is None:
                self._at_rest_since_ns = now_ns
            elif asked_ns - self._at_rest_since_ns >= self._least_rest_ns:  # an old timer can ask sooner
                referee.close()
                self.done = True

    def _restart(self, worker: Address, rank: int = 0) -> None:
        if worker not in self._restarting:
            self._restarting.add(worker)
            self._dispatcher.commands.append(Restart(worker, rank))

    def _set_timer(self, name: str, delay_ns: int) -> None:
        if name not in self._timers:
            self._timers.add(name)
            self._dispatcher.commands.append(SetTimer(delay_ns, name))


def _record(request: int, index: int, number: int, item: WorkItem, arrival_ns: int) -> RequestRecord:
    return RequestRecord(
        request=request,
        index=index,
        pass_number=number,
        prompt_tokens=len(item.prompt),
        arrival_ns=arrival_ns,
    )
