"""Takes each request through the workers, retries it when one dies, and records what comes back."""

from dataclasses import dataclass, field

from cluster.driver.arrivals import faults_for
from cluster.driver.router import Router
from cluster.protocol.commands import Command, Deliver, Send
from cluster.protocol.config import Config
from cluster.protocol.faults import WORKER_KINDS, Fault
from cluster.protocol.ids import Address
from cluster.protocol.layout import Layout
from cluster.protocol.messages import Abort, Fail, Handoff, Output, PeerDied, Request, Strike, Submit
from cluster.protocol.recent import Recent
from cluster.protocol.results import RequestRecord, Status
from cluster.protocol.tags import as_seen
from cluster.protocol.workload import WorkItem
from cluster.subjects.registry import contract_for


@dataclass(slots=True)
class Flight:
    """An open request."""

    item: WorkItem
    record: RequestRecord
    prompt: tuple[int, ...]
    faults: dict[int, Fault]  # yet to fire
    streamed: bool
    attempt: int = 0
    worker: Address | None = None
    charges: list[tuple[Router, str, int]] = field(default_factory=list)
    handoff: Handoff | None = None
    lessor_attempt: int = 0  # the attempt that was granted the hand-off's lease
    fate: tuple[Status, str] | None = None  # how it must end, whatever becomes of its worker
    retrying: bool = False
    overdue: list[int] = field(default_factory=list)  # timed faults whose time has come
    call: "Call | None" = None  # until it goes to the worker that answers it
    shares_handoff: bool = False  # with the other choices of its call, so it cannot be sent again alone


@dataclass(eq=False)
class Call:
    """The choices of one request to the API. They take each leg together."""

    count: int
    ready: list[Flight] = field(default_factory=list)  # for the next leg
    ended: int = 0


class Dispatcher:
    """What a proxy in front of the workers does."""

    def __init__(self, config: Config, layout: Layout, router: type[Router]) -> None:
        self.now_ns = 0
        self.commands: list[Command] = []
        self.flights: dict[int, Flight] = {}  # by request
        self.open_tokens: dict[int, int] = {}  # the most that each of them can grow to
        self.records: list[RequestRecord] = []
        self.just_ended: list[RequestRecord] = []  # the session empties it
        self._config, self._contract = config, contract_for(config)
        self._call: Call | None = None  # the latest
        self._row_bytes = layout.row_bytes
        roles = config.workers.roles()
        self.up = {name: Address(name) for name in roles}
        self._prefill = router(config, [name for name, role in roles.items() if role == "prefill"])
        self._decode = router(config, [name for name, role in roles.items() if role != "prefill"])
        self._by_attempt: dict[int, Flight] = {}
        self._attempts = 0
        self._kept: Recent[tuple[int, tuple[int, ...]], Handoff] = Recent()  # by namespace and conversation
        self._backlog: list[Flight] = []  # waiting for a worker to come back

    def begin(self, item: WorkItem, record: RequestRecord, streamed: bool = False) -> None:
        faults = dict(faults_for(self._config, record.request, record.index))
        self.flights[record.request] = flight = Flight(item, record, tuple(item.prompt), faults, streamed)
        self.open_tokens[record.request] = len(flight.prompt) + item.max_tokens
        self.records.append(record)
        if item.choice and self._contract.fans_out:
            flight.call = self._call = self._call if item.choice.number else Call(item.choice.count)
        self._route(flight)

    def cancel(self, request: int, stop_string: bool = False) -> None:
        """The client hangs up, or has all that it asked for."""
        flight = self.flights.get(request)
        if flight is None or flight.fate:
            return
        flight.fate = ("finished", "stop") if stop_string else ("aborted", "abort")
        if flight.worker:
            self.commands.append(Send(flight.worker, Abort(flight.attempt)))
        elif not flight.call:
            self._backlog.remove(flight)
            self._route(flight)

    def fired(self, index: int, request: int) -> None:
        flight = self.flights.get(request)
        fault = flight.faults.pop(index, None) if flight else None
        if flight and fault:
            flight.retrying |= fault.kind == "retry" and self._config.proxy.retries != "none"
            if fault.kind == "abort":
                flight.fate = flight.fate or ("aborted", "abort")
            elif fault.kind == "error":
                flight.fate = flight.fate or ("failed", "injected error")

    def strike(self, strike: Strike) -> None:
        """Pass a fault on to the worker of the role that it names: the request's own, if it has one."""
        router = self._prefill if strike.fault.worker == "prefill" and self._prefill.workers else self._decode
        flight = self.flights.get(strike.request)
        served = flight.record.workers[::-1] if flight else []
        if flight:
            flight.faults.pop(strike.index, None)
        for name in [*served, *router.workers]:
            if name in router.load and name in self.up:
                self.commands.append(Send(self.up[name], strike))
                return

    def strike_now(self, flight: Flight, index: int) -> None:
        """A timed fault goes to the request's worker, and follows the request until it has fired."""
        flight.overdue.append(index)
        self._send_overdue(flight, [index])

    def output(self, output: Output) -> None:
        flight = self._by_attempt.get(output.attempt)
        if flight is None:
            return
        record = flight.record
        if admission := output.admission:
            if not record.tokens:
                record.prefix_hit, record.offload_hit = admission.prefix_hit, admission.offload_hit
                record.queue_ns, record.handoff_first = admission.queue_ns, flight.handoff is not None
            record.decode_prefix_hit = admission.decode_prefix_hit
            record.decode_queue_ns += admission.decode_queue_ns
            record.transfer_ns += admission.transfer_ns
        if tokens := output.tokens:
            if len(flight.charges) > 1:  # a push's prefill worker is done with it
                self._discharge(flight.charges.pop(0))
            record.tokens += tokens
            record.logprobs += output.logprobs
            # Outputs that reach the driver in one turn are still separate chunks to a client.
            times, at_ns = record.token_ns, self.now_ns
            if times and times[-1] >= at_ns:
                at_ns = times[-1] + 1
            times += [at_ns] * len(tokens)
        if output.experts:
            record.experts += output.experts
        if flight.streamed and (tokens or output.experts):
            cached = record.prefix_hit + record.offload_hit
            self.commands.append(
                Deliver(
                    record.request,
                    tokens,
                    output.logprobs,
                    output.experts,
                    top=output.top,
                    cached_tokens=cached,
                )
            )
        if output.finish:
            self._attempt_ended(flight, output)

    def prefill_failed(self, attempt: int) -> None:
        for flight in self.flights.values():
            if flight.handoff and flight.lessor_attempt == attempt and flight.worker:
                self.commands.append(Send(flight.worker, Fail(flight.attempt)))

    def lost(self, worker: Address) -> None:
        self.up.pop(worker.name, None)
        self.commands.extend(Send(peer, PeerDied(worker)) for peer in self.up.values())
        for flight in list(self.flights.values()):
            if flight.handoff and flight.handoff.lease.issuer == worker:
                flight.handoff = None
            if flight.worker == worker:
                self._close_attempt(flight)
                self.revoke(flight)
                self._route(flight)

    def ready(self, worker: Address) -> None:
        self.up[worker.name] = worker
        backlog, self._backlog = self._backlog, []
        for flight in backlog:
            self._route(flight)

    def _attempt_ended(self, flight: Flight, output: Output) -> None:
        retrying = flight.retrying
        self._close_attempt(flight)
        if output.handoff and output.finish != "handoff":
            conversation = (*as_seen(flight.prompt, flight.item.images), *flight.record.tokens)
            self._kept.put((flight.item.tenant.namespace, conversation), output.handoff)
        if output.finish == "handoff":
            flight.handoff, flight.lessor_attempt = output.handoff, output.attempt
            self._route(flight)
        elif output.finish == "error":
            self._end(flight, "failed", output.error)
        elif flight.fate:
            self._end(flight, *flight.fate)
        elif output.finish != "abort":
            self._end(flight, "finished", str(output.finish))
        elif retrying:
            if flight.shares_handoff or self._config.proxy.retries != "decode":
                self.revoke(flight)
            self._route(flight)
        else:
            self._end(flight, "aborted", "abort")

    def _route(self, flight: Flight) -> None:
        if flight.call:
            flight.call.ready.append(flight)
            self._route_call(flight.call)
        else:
            flight.shares_handoff = False
            self._start_attempt(flight)

    def _route_call(self, call: Call) -> None:
        """If anything has befallen one of its choices, each of the others starts again alone."""
        if len(call.ready) + call.ended < call.count:
            return
        flights, call.ready = sorted(call.ready, key=lambda each: each.record.request), []
        all_up = len(self.up) == len(self._prefill.workers) + len(self._decode.workers)
        whole = (
            all_up
            and not call.ended
            and not any(each.fate or (each.attempt and not each.handoff) for each in flights)
        )
        for flight in flights:
            if not whole or flight.handoff or not self._prefill.workers:
                flight.call = None
            if whole:
                flight.shares_handoff = True
                self._start_attempt(flight, first_choice=flights[0])
            else:
                self.revoke(flight)
                self._route(flight)

    def _start_attempt(self, flight: Flight, first_choice: Flight | None = None) -> None:
        """On a prefill worker, unless it has a hand-off or there are none. No proxy splits a prompt that
        comes in pieces between two workers."""
        item, record = flight.item, flight.record
        tokens = record.tokens
        if flight.fate or len(tokens) == item.max_tokens or (tokens and tokens[-1] in item.stop_tokens):
            self.revoke(flight)
            reason = "stop" if tokens and tokens[-1] in item.stop_tokens else "length"
            self._end(flight, *(flight.fate or ("finished", reason)))
            return
        prefills = flight.handoff is None and bool(self._prefill.workers) and not item.pieces
        pushes = self._config.transfer.mode == "push" and item.max_tokens - len(tokens) > 1
        pushes = prefills and (pushes or self._contract.always_pushes)
        routers = [self._prefill, self._decode] if pushes else [self._prefill if prefills else self._decode]
        choices = [[name for name in router.workers if name in self.up] for router in routers]
        if not all(choices):
            self._backlog.append(flight)
            return
        for router, up in zip(routers, choices, strict=True):
            beside = first_choice and first_choice.worker
            name = beside.name if beside else router.choose(flight.prompt, up)
            weight = len(flight.prompt) + (item.max_tokens if router is self._decode else 0)
            router.load[name] += weight
            flight.charges.append((router, name, weight))
            record.workers.append(name)
        flight.worker = self.up[record.workers[-1]]
        submit = Submit(
            request=self._next_attempt(flight),
            prefill_only=prefills and not pushes,
            handoff=flight.handoff,
            earlier_turn=self._take_earlier_turn(flight) if prefills and not first_choice else None,
            push_from=self.up[record.workers[-2]] if pushes else None,
            choice=item.choice if first_choice else None,
        )
        self.commands.append(Send(flight.worker, submit))
        self._send_overdue(flight, flight.overdue)

    def _take_earlier_turn(self, flight: Flight) -> Handoff | None:
        """A proxy knows a conversation by an id. Here it is the latest one that the prompt continues."""
        prompt = tuple(as_seen(flight.prompt, flight.item.images)) if self._kept else ()
        for key in reversed(self._kept):
            namespace, tokens = key
            if namespace == flight.item.tenant.namespace and prompt[: len(tokens)] == tokens:
                return self._kept.pop(key)
        return None

    def _send_overdue(self, flight: Flight, indices: list[int]) -> None:
        for index in indices:
            if flight.worker and (fault := flight.faults.get(index)):
                self.commands.append(Send(flight.worker, Strike(index, fault, flight.record.request)))
                if fault.kind in WORKER_KINDS:  # it needs no live request, so it is sure to fire
                    del flight.faults[index]

    def _next_attempt(self, flight: Flight) -> Request:
        item, record = flight.item, flight.record
        self._attempts = flight.attempt = self._attempts + 1
        self._by_attempt[flight.attempt] = flight
        rows = len(record.experts) // self._row_bytes if record.experts else 0
        return Request(
            id=record.request,
            attempt=flight.attempt,
            prompt=flight.prompt,
            max_tokens=item.max_tokens,
            output=tuple(record.tokens),
            stop_tokens=item.stop_tokens,
            sampling=item.sampling,
            tenant=item.tenant,
            images=item.images,
            pieces=() if record.tokens else item.pieces,
            experts_from=None if item.experts_from is None else item.experts_from + rows,
            faults=tuple(flight.faults.items()),
        )

    def _close_attempt(self, flight: Flight) -> None:
        del self._by_attempt[flight.attempt]
        while flight.charges:
            self._discharge(flight.charges.pop())
        flight.worker, flight.retrying = None, False

    def _discharge(self, charge: tuple[Router, str, int]) -> None:
        router, name, weight = charge
        router.load[name] -= weight

    def revoke(self, flight: Flight) -> None:
        """No decode worker will release its lease, so do not leave it to time out."""
        if flight.handoff:
            self.commands.append(Send(flight.handoff.lease.issuer, Abort(flight.lessor_attempt)))
            flight.handoff = None

    def _end(self, flight: Flight, status: Status, reason: str) -> None:
        record = flight.record
        if status != "finished" and flight.handoff and flight.handoff.early:  # its prefill may still run
            self.revoke(flight)
        record.status, record.reason, record.end_ns = status, reason, self.now_ns
        self.just_ended.append(record)
        del self.flights[record.request], self.open_tokens[record.request]
        if flight.streamed:
            self.commands.append(Deliver(record.request, (), (), b"", status, reason))
        if flight.call:
            flight.call.ended += 1
            self._route_call(flight.call)
