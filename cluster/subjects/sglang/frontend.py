"""Stands for SGLang's router and tokenizer manager, which bring requests to a scheduler and take its output.

The router sends a request to a prefill and a decode worker at once, answers from the decode worker, and hangs
up on either when the other fails. Here the decode worker's frontend does that job.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from sglang.srt.managers import io_struct

from cluster.protocol.ids import DRIVER, Address, Role, TransferId
from cluster.protocol.messages import (
    Abort,
    Admission,
    Excuse,
    Fail,
    Finish,
    Message,
    Output,
    PeerDied,
    PushDone,
    PushQuery,
    PushRequest,
    Request,
    Submit,
)
from cluster.protocol.outbox import Outbox
from cluster.protocol.recent import Recent
from cluster.subjects.sglang.model.server import Server, generate_request, number_of, outputs_in, rid_of

_PRIORITIES, _PRIORITY_STEP = 3, 20  # a step is more than it takes to preempt
# The help of `disaggregation_decode_retraction_backup` says that a request may end so.
_DOCUMENTED_REFUSALS = ("Retracted under decode memory pressure", "Retraction host KV pool exhausted")


class PrefillReply(Message, frozen=True):
    """The prefill worker's answer to the router."""

    attempt: int
    error: str


@dataclass(eq=False)
class RoutedRequest:
    """One attempt on one worker. Its number gives its bootstrap room."""

    request: Request
    arrived_ns: int
    peer: Address | None = None
    load: TransferId | None = None
    tokens: list[int] = field(default_factory=list)  # the prompt, and what the model has been fed since
    hit: int = 0  # tokens that a decode worker found in its own cache
    sent: int = 0  # tokens of its output
    fate: tuple[Finish, str] | None = None  # how it must end, whatever SGLang makes of it
    ended_ns: int | None = None
    admission: dict[str, Any] = field(default_factory=dict)
    reported: bool = False  # its transfer's outcome has been sent, or received
    outcomes_due: int = 0  # on a decode worker: from each rank of its peer, to each of its own that it serves
    outcomes: set[object] = field(default_factory=set)  # those that have come
    prefilled: bool = False  # the prefill worker has answered that all went well
    hold_expired: bool = False  # decode held its pages until the hold's deadline
    places: dict[int, tuple[int, int]] = field(default_factory=dict)  # of the blocks that it last wrote

    @property
    def rid(self) -> str:
        return rid_of(self.request.attempt)

    @property
    def lacks_an_outcome(self) -> bool:
        return self.prefilled and len(self.outcomes) < max(1, self.outcomes_due)


class Frontend:
    def __init__(
        self, server: Server, role: Role, out: Outbox, port_of: Callable[[Address], int], cancels: bool
    ) -> None:
        self._cancels = cancels
        self.open: dict[int, RoutedRequest] = {}
        self._server, self._role, self._out, self._port_of = server, role, out, port_of
        self.on_failed: Callable[[RoutedRequest], None] = lambda _: None  # on a decode worker
        self.lost_elsewhere: Callable[[], bool] = lambda: False  # an outcome, which holds it up too
        self._lost_one = False
        self._ended: Recent[int, RoutedRequest] = Recent()

    def get(self, attempt: int) -> RoutedRequest | None:
        return self.open.get(attempt) or self._ended.get(attempt)

    def find(self, room_or_rid: int | str) -> RoutedRequest:
        attempt = number_of(room_or_rid) if isinstance(room_or_rid, int) else int(room_or_rid.rstrip("."))
        return self.open.get(attempt) or self._ended[attempt]

    def message(self, message: Message) -> None:
        match message:
            case Submit(request=request, push_from=prefill):
                load = self._out.next_transfer() if prefill else None
                if prefill and load:
                    self._out.send(prefill, PushRequest(load=load, request=request, targets=()))
                self._begin(RoutedRequest(request, self._out.now_ns, prefill, load), message.refuse)
            case PushRequest(load=load, request=request):
                self._begin(RoutedRequest(request, self._out.now_ns, load.issuer, load), message.refuse)
            case Abort(attempt):
                self._hang_up(self.open.get(attempt), "abort")
            case Fail(attempt):
                self._hang_up(self.open.get(attempt), "error", "injected error")
            case PushQuery(load=load):
                self._hang_up(next((each for each in self.open.values() if each.load == load), None), "abort")
            case PrefillReply(attempt, error) if error:
                self._hang_up(self.open.get(attempt), "error", f"on its prefill worker: {error}")
            case PrefillReply(attempt) if attempt in self.open:
                self.open[attempt].prefilled = True
            case PeerDied(peer):
                for routed in list(self.open.values()):
                    streaming = self._role == "decode" and routed.sent > len(routed.request.output)
                    if routed.peer == peer and not (routed.prefilled or streaming):
                        self._hang_up(routed, "error", f"{peer} died")

    def output(self, output: Any) -> None:
        """What the scheduler sends towards its clients."""
        for each in outputs_in(output):
            self._take(*each)

    def _begin(self, routed: RoutedRequest, refuse: bool) -> None:
        request = routed.request
        routed.tokens, routed.sent = [*request.prompt, *request.output], len(request.output)
        self.open[request.attempt] = routed
        if refuse:
            self._end(routed, (), "error", "rejected")
            return
        port = routed.peer and self._port_of(self._out.me if self._role == "prefill" else routed.peer)
        ranked = self._server.scheduler.enable_priority_scheduling
        priority = request.id % _PRIORITIES * _PRIORITY_STEP if ranked else None
        count, tenant = request.max_tokens - routed.sent, request.tenant
        self._server.send(
            generate_request(
                request.attempt,
                routed.tokens,
                count,
                request.stop_tokens,
                priority,
                port,
                tenant.cache_salt,
                tenant.adapter,
            )
        )

    def _hang_up(self, routed: RoutedRequest | None, finish: Finish, error: str = "") -> None:
        if routed and not routed.fate:
            routed.fate = finish, error
            if queue := self._server.list_of(routed.rid):  # each has its own code for an abort
                self._out.mark(f"{self._role}_abort_in_{queue.lower()}")
            self._server.send(io_struct.AbortReq(rid=routed.rid))
            self._cancel_prefill(routed)

    def _cancel_prefill(self, routed: RoutedRequest) -> None:
        if self._cancels and self._role == "decode" and routed.peer and routed.load and not routed.prefilled:
            self._out.send(routed.peer, PushQuery(routed.load, cancel=True))

    def _take(self, rid: str, tokens: tuple[int, ...], reason: dict[str, Any] | None) -> None:
        routed = self.find(rid)
        if routed.ended_ns is not None:  # the tokenizer manager has forgotten it, and drops this too
            return
        if routed.fate:
            if reason:
                self._end(routed, (), *routed.fate)
        elif not reason:
            self._stream(routed, tokens, None, "")
        elif reason["type"] == "abort":
            if reason["message"].startswith(_DOCUMENTED_REFUSALS):
                self._out.mark("retraction_refused")
                self._out.send(DRIVER, Excuse("retraction-refused", routed.request.id))
            self._end(routed, (), "error", reason["message"])
        else:
            self._end(routed, tokens, reason["type"], "")

    def _stream(
        self, routed: RoutedRequest, tokens: tuple[int, ...], finish: Finish | None, error: str
    ) -> None:
        if self._role != "prefill":
            admission, routed.admission = Admission(**routed.admission) if routed.admission else None, {}
            logprobs = (0.0,) * len(tokens)
            self._out.outputs.append(
                Output(
                    routed.request.attempt, routed.sent, tokens, logprobs, finish, error, admission=admission
                )
            )
            routed.sent += len(tokens)

    def _end(self, routed: RoutedRequest, tokens: tuple[int, ...], finish: Finish, error: str) -> None:
        attempt, routed.ended_ns = routed.request.attempt, self._out.now_ns
        self._ended.put(attempt, self.open.pop(attempt))
        self._stream(routed, tokens, finish, error)
        failed = finish in ("abort", "error")
        if self._role == "prefill" and routed.peer and routed.load:
            self._out.send(routed.peer, PrefillReply(attempt, error or finish if failed else ""))
            if not routed.reported:  # for kvrig's own checks, which follow a push to its end
                self._out.send(routed.peer, PushDone(load=routed.load, ok=False))
        elif failed:
            self.on_failed(routed)
            self._excuse_if_lost(routed, error)
            if not routed.fate:
                self._cancel_prefill(routed)
        routed.fate = routed.fate or ((finish, error) if failed else None)

    def has_lost_an_outcome(self) -> bool:
        return self._lost_one or any(each.lacks_an_outcome for each in self.open.values())

    def _excuse_if_lost(self, routed: RoutedRequest, error: str) -> None:
        """Only a fault loses a transfer's outcome. Its request then keeps its pages until it times out, and
        those that wait for the pages time out with it."""
        lost = routed.lacks_an_outcome
        self._lost_one = lost or self.has_lost_an_outcome()
        if lost or ("timed out" in error.lower() and (self._lost_one or self.lost_elsewhere())):
            self._out.send(DRIVER, Excuse("outcome-lost", routed.request.id))
