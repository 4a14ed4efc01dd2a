"""Plays vLLM's API server and its prefill-decode proxy: requests go in, tokens and hand-offs come out."""

import re
from collections import ChainMap
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache, partial
from itertools import count
from typing import Any

import msgspec
from msgspec.structs import asdict, replace
from vllm.sampling_params import SamplingParams
from vllm.v1.engine import FinishReason
from vllm.v1.request import RequestStatus

from cluster.protocol.commands import SetTimer
from cluster.protocol.config import Config
from cluster.protocol.ids import DRIVER, TransferId
from cluster.protocol.layout import Layout
from cluster.protocol.messages import (
    Abort,
    Admission,
    Evict,
    Excuse,
    Fail,
    Finish,
    Handoff,
    Message,
    Output,
    PrefillFailed,
    Request,
    Reset,
    Submit,
)
from cluster.protocol.outbox import Outbox
from cluster.protocol.recent import Recent
from cluster.protocol.tags import as_seen
from cluster.standins.patching import nothing
from cluster.subjects.vllm.handoff import VllmHandoff
from cluster.subjects.vllm.harness import Settings
from cluster.subjects.vllm.legs import Leg, LegParams
from cluster.subjects.vllm.model.engine import EngineLoop
from cluster.subjects.vllm.model.experts import rows_of
from cluster.subjects.vllm.transfer_config import proxy_of

_PINNED = (1 << 13) - 1  # as many bits of a hash as decide its place in a small set
_ENDINGS = [f"{byte:02x}" for byte in range(256)]


@lru_cache(maxsize=4096)
def request_name(shared: str, attempt: int) -> str:
    """As the server names it: a part that the proxy gives both sides of a hand-off, and eight hex digits.

    vLLM walks through sets of ids, in an order that depends on the process's hash seed. So the last digits
    are chosen to give the id the same low hash bits in every process.
    """
    stems, wanted = (f"{shared}-{attempt % 256:02x}{number:04x}" for number in count()), attempt & _PINNED
    return next(stem + end for stem in stems for end in _ENDINGS if hash(stem + end) & _PINNED == wanted)


def shared_part(request_id: str) -> str:
    return request_id.rpartition("-")[0]


@dataclass(eq=False)
class LiveRequest:
    """One request in vLLM's scheduler."""

    submit: Submit
    leg: Leg
    tokens: list[int]  # the prompt and every output so far
    offset: int  # in the request's output
    arrived_ns: int
    admission: Admission | None  # as far as it is known, until it is reported
    loading_ns: int | None = None  # when its first load began
    loads_ended: int = 0
    scheduled_ns: int | None = None
    granted_ns: int | None = None  # when its prefill ended
    aborted_ns: int | None = None  # when the engine was told to
    pulled: bool = False  # whether its blocks hold a hand-off, which has the private groups too
    experts: bytes = b""  # rows that the client has yet to get
    places: dict[int, tuple[int, int]] = field(default_factory=dict)  # by block: its group and table entry
    session: Any = None  # the `Session` that sends its prompt, if that comes in pieces

    @property
    def request(self) -> Request:
        return self.submit.request

    def seen(self, count: int) -> list[int]:
        """Its first tokens, with its images in them."""
        return as_seen(self.tokens[:count], self.request.images)


class PieceDue(Message, frozen=True):
    request_id: str


class DecodeLegArrived(Message, frozen=True):
    """Under `decode_first` it lets the prefill leg arrive."""

    request_id: str


class Frontend:
    def __init__(
        self, core: Any, settings: Settings | None, out: Outbox, layout: Layout, config: Config
    ) -> None:
        self.loop = EngineLoop(core, self.forward)
        self._out, self._layout, self._proxy = out, layout, proxy_of(config)
        self._params = LegParams(core, settings, config)
        self.harness, self.renews_leases = self._params.harness, self._params.renews_leases
        self._live: dict[str, LiveRequest] = {}
        self._names: dict[int, str] = {}  # of those, by attempt
        self._ended: Recent[str, LiveRequest] = Recent()
        self._by_transfer: Recent[str, int] = Recent()
        self.attempts = ChainMap(self._live, self._ended)
        self.leases: Recent[str, TransferId] = Recent()  # by the id of the request on its prefill worker
        self.request_by_lease: Recent[TransferId, str] = Recent()  # for this worker's own leases
        self._leg: Leg  # the latest
        self._early: list[Leg] = []  # prefill legs whose decode legs leave in this turn
        self._unheard: dict[
            int, str
        ] = {}  # by attempt: prefill requests that go on after their early hand-off
        self._on_the_way: dict[str, Callable[[], None]] = {}  # adds one that waits for its decode leg

    def receive(self, message: Message) -> None:
        match message:
            case Submit():
                self.submit(message)
            case DecodeLegArrived(request_id):
                self._arrive(request_id)
            case PieceDue(request_id) if request_id in self._live:
                self._send_pieces(request_id)
            case Abort(attempt) if attempt in self._unheard:
                request_id = self._unheard.pop(attempt)
                self._excuse_if_slow(self.attempts[request_id], self.attempts[request_id].arrived_ns)
                self._hang_up(request_id)
            case Abort(attempt):
                self._finish(self._names.get(attempt, ""), "abort")
            case Fail(attempt, breaks_contract):
                request_id = self._names.get(attempt, "")
                self._finish(request_id, "error", f"injected error on {self._out.me}", breaks_contract)
            case Reset(preempt):
                self.loop.reset(partial(self._out.mark, "reset_refused"), preempt)
            case Evict():
                self.loop.evict()

    def submit(self, submit: Submit) -> None:
        request, handoff = submit.request, submit.handoff
        tokens, admission, experts = [*request.prompt, *request.output], Admission(), b""
        if not (submit.choice and submit.choice.number):
            self._leg = self._params.leg(submit)
        leg = self._leg
        shared, params = leg.engine_request(submit)
        request_id = request_name(shared, request.attempt)
        if params and isinstance(handoff, VllmHandoff):
            admission, experts = handoff.admission, handoff.experts
            self.leases.put(handoff.request_id, handoff.lease)
        if isinstance(handoff, VllmHandoff) and self._proxy.dispatch == "decode_first":
            self._out.send(handoff.lease.issuer, DecodeLegArrived(handoff.request_id))
        sampling = SamplingParams(
            max_tokens=1 if submit.prefill_only else request.max_tokens - len(request.output),
            temperature=request.sampling.temperature,
            seed=leg.seed(submit),
            stop_token_ids=list(request.stop_tokens),
            extra_args=params and {"kv_transfer_params": params},
            routed_experts_prompt_start=self._first_row(request, experts),
        )
        self._live[request_id] = LiveRequest(
            submit, leg, tokens, len(request.output), self._out.now_ns, admission
        )
        self._live[request_id].experts = experts
        self._names[request.attempt] = request_id
        self._by_transfer.put(leg.transfer, request.id)
        leg.request_ids.append(request_id)

        def added(vllm_request: Any) -> None:
            """A connector may leave the prompt's end to the decode worker."""
            del tokens[vllm_request.num_tokens :]

        add = partial(self.loop.add, request_id, **asdict(request.tenant))
        self._on_the_way[request_id] = partial(add, tokens, sampling, added, images=request.images)
        if request.pieces:
            from cluster.subjects.vllm.sessions import Session  # `AsyncLLM` takes a second to import

            self._live[request_id].session = Session(request, sampling, partial(add, on_added=nothing))
            self._on_the_way[request_id] = partial(self._send_pieces, request_id)
        if not (submit.prefill_only and self._proxy.dispatch == "decode_first"):
            self._arrive(request_id)
        if submit.refuse:  # as vLLM's server does, so that its connector lets the prefill worker know
            self._finish(request_id, "error", f"{self._out.me} refused it")
        elif leg.broken:
            self._end_with_its_call(request_id)
        elif submit.prefill_only and self._proxy.dispatch != "serial" and len(leg.request_ids) == leg.count:
            self._early.append(leg)

    def send_decode_legs(self) -> None:
        """Once a turn's messages are in, since a fault among them may have ended the request."""
        for leg in self._early:
            if not leg.broken:
                self._unheard |= {self._live[each].request.attempt: each for each in leg.request_ids}
                self._hand_off(leg, early=True)
        self._early.clear()

    def forward(self, output: Any) -> None:
        """Pass on an `EngineCoreOutput`."""
        request_id, reason = output.request_id, output.finish_reason
        if not (attempt := self._live.get(request_id)):  # the server drops what comes after an abort
            if reason is not None and request_id in self._unheard.values():
                self._prefilled_unheard(self.attempts[request_id], reason)
            return
        if output.prefill_stats:
            self._admitted(attempt, output.prefill_stats)
        if output.routed_experts is not None and attempt.request.experts_from is not None:
            attempt.experts += rows_of(output.routed_experts, self._layout)
        if reason == FinishReason.ERROR:
            if turn := attempt.submit.earlier_turn:
                self._excuse_if_slow(attempt, turn.granted_ns)
            if attempt.session:  # a piece that is on its way would open it again
                self.loop.abort(request_id)
            self._end(request_id, "error", "its load failed")
        elif attempt.session and attempt.session.unanswered:
            attempt.session.unanswered -= reason is not None
        elif attempt.submit.prefill_only:  # the decode worker samples the first token again
            attempt.granted_ns = self._out.now_ns
            if attempt.leg.finished(attempt.submit, output.kv_transfer_params):
                self._hand_off(attempt.leg, early=False)
        else:
            tokens = tuple(output.new_token_ids)
            self._send(
                attempt,
                tokens=tokens,
                logprobs=(0.0,) * len(tokens),
                admission=attempt.admission,
                experts=attempt.experts,
            )
            attempt.tokens += tokens
            attempt.experts = b""
            attempt.offset += len(tokens)
            attempt.admission = None
            if reason is not None:
                params = output.kv_transfer_params or {}
                kept = self._lease(request_id, params) if params.get("do_remote_decode") else None
                self._end(request_id, "stop" if reason == FinishReason.STOP else "length", handoff=kept)

    def request_in(self, text: str) -> int | None:
        """The request whose name or transfer id is in the text."""
        return next(
            (self._by_transfer[part] for part in re.findall(r"\b\d{6}\b", text) if part in self._by_transfer),
            None,
        )

    def _arrive(self, request_id: str) -> None:
        if add := self._on_the_way.pop(request_id, None):
            add()

    def _send_pieces(self, request_id: str) -> None:
        if gap_ms := self._live[request_id].session.send_more():
            self._out.emit(SetTimer(round(gap_ms * 1e6), PieceDue(request_id)))

    def _prefilled_unheard(self, attempt: LiveRequest, reason: Any) -> None:
        del self._unheard[attempt.request.attempt]
        self._excuse_if_slow(attempt, attempt.arrived_ns)
        if reason != FinishReason.ERROR:
            attempt.granted_ns = self._out.now_ns
        elif self._proxy.cancels:
            self._out.send(DRIVER, PrefillFailed(attempt.request.attempt))

    def _excuse_if_slow(self, attempt: LiveRequest, since_ns: int) -> None:
        """No heartbeat extends a wait for a prefill that has not ended, or for a next turn."""
        if self._out.now_ns - since_ns >= (self._out.lease_ticks - 1) * self._out.tick_ns:
            self._out.send(DRIVER, Excuse("hand-off-timed-out", attempt.request.id))

    def _first_row(self, request: Request, handed_off: bytes) -> int:
        """A proxy asks the decode worker only for the routed experts that the prefill worker did not give."""
        if request.experts_from is None:
            return 0
        return request.experts_from + len(handed_off) // self._layout.row_bytes

    def _admitted(self, attempt: LiveRequest, stats: Any) -> None:
        assert attempt.admission and attempt.scheduled_ns is not None
        local, waited_ns = stats.num_local_cached_tokens, attempt.scheduled_ns - attempt.arrived_ns
        if attempt.submit.handoff:
            queued_ns = min((attempt.loading_ns or attempt.scheduled_ns) - attempt.arrived_ns, waited_ns)
            attempt.admission = replace(
                attempt.admission,
                decode_prefix_hit=local,
                decode_queue_ns=queued_ns,
                transfer_ns=waited_ns - queued_ns,
            )
        else:
            stored = stats.num_external_cached_tokens
            attempt.admission = Admission(prefix_hit=local, offload_hit=stored, queue_ns=waited_ns)

    def _hand_off(self, leg: Leg, early: bool) -> None:
        """Each choice has a lease of its own, but the proxy gets one answer for them all."""
        params = self._params.for_decode(leg, early)
        for request_id in leg.request_ids:
            self._end(request_id, "handoff", handoff=self._lease(request_id, params, early))

    def _lease(self, request_id: str, params: dict[str, Any], early: bool = False) -> Handoff:
        attempt, lease = self._live[request_id], self._out.next_transfer()
        self.leases.put(request_id, lease)
        self.request_by_lease.put(lease, request_id)
        return VllmHandoff(
            lease=lease,
            request=attempt.request.id,
            tokens=len(attempt.request.prompt) + attempt.offset,
            tables=tuple(map(tuple, params.get("remote_block_ids") or ())),
            early=early,
            transfer=attempt.leg.transfer,
            request_id=request_id,
            granted_ns=self._out.now_ns,
            experts=attempt.experts,
            kv_transfer_params=msgspec.json.encode(params),
            admission=attempt.admission or Admission(),
        )

    def _finish(
        self, request_id: str, finish: Finish, error: str = "", breaks_contract: bool = False
    ) -> None:
        """The server can only abort, even after an error of its own."""
        if request_id not in self._live:
            return
        if breaks_contract:
            self._out.mark("ended_with_error")
            end = self.loop.core.scheduler.finish_requests
            self.loop.inputs.append(partial(end, request_id, RequestStatus.FINISHED_ERROR))
        elif finish == "abort":
            self._hang_up(request_id)
        else:
            self._abort(request_id)
        self._end(request_id, finish, error)

    def _hang_up(self, request_id: str) -> None:
        if self._proxy.cancels or not self.attempts[request_id].submit.prefill_only:
            self._abort(request_id)
        else:
            self._out.mark("prefill_not_cancelled")
            self._arrive(request_id)

    def _abort(self, request_id: str) -> None:
        if not self._on_the_way.pop(request_id, None) and self.attempts[request_id].granted_ns is None:
            self.attempts[request_id].aborted_ns = self._out.now_ns
            self.loop.abort(request_id)

    def _end(self, request_id: str, finish: Finish, error: str = "", handoff: Handoff | None = None) -> None:
        attempt = self._live.pop(request_id)
        self._send(attempt, finish=finish, error=error, handoff=handoff)
        del self._names[attempt.request.attempt]
        self._ended.put(request_id, attempt)
        if finish in ("abort", "error") and not attempt.leg.broken:
            attempt.leg.broken = True
            for other in filter(self._live.__contains__, attempt.leg.request_ids):
                self._end_with_its_call(other)

    def _end_with_its_call(self, request_id: str) -> None:
        self._out.send(DRIVER, Excuse("other-choice-ended", self._live[request_id].request.id))
        self._finish(request_id, "error", "another choice of its call was aborted or failed")

    def _send(self, attempt: LiveRequest, **fields: Any) -> None:
        self._out.outputs.append(Output(attempt.request.attempt, attempt.offset, **fields))
