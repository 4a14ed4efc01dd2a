"""Plays vLLM's API server and its prefill-decode proxy: requests go in, tokens and hand-offs come out."""

import re
from collections import ChainMap
from dataclasses import dataclass, field
from functools import lru_cache, partial
from itertools import count
from typing import Any

import msgspec
from msgspec.structs import replace
from vllm.sampling_params import SamplingParams
from vllm.v1.engine import FinishReason
from vllm.v1.request import RequestStatus

from cluster.protocol.ids import TransferId
from cluster.protocol.layout import Layout
from cluster.protocol.messages import (
    Abort,
    Admission,
    Evict,
    Fail,
    Finish,
    Handoff,
    Message,
    Output,
    Request,
    Reset,
    Submit,
)
from cluster.protocol.outbox import Outbox
from cluster.protocol.recent import Recent
from cluster.subjects.vllm.connectors.harness import Settings
from cluster.subjects.vllm.handoff import VllmHandoff
from cluster.subjects.vllm.model.engine import EngineLoop
from cluster.subjects.vllm.model.experts import rows_of
from cluster.subjects.vllm.transfer_config import hand_off_connector, harness_for

_PINNED = (1 << 13) - 1  # as many bits of a hash as decide its place in a small set


@lru_cache(maxsize=4096)
def request_name(first_attempt: int, attempt: int) -> str:
    """As the server names it: a part that the proxy gives both sides of a hand-off, and eight hex digits.

    vLLM walks through sets of ids, in an order that depends on the process's hash seed. So the last digits
    are chosen to give the id the same low hash bits in every process.
    """
    names = (f"{first_attempt:06d}-{attempt % 256:02x}{number:06x}" for number in count())
    return next(name for name in names if (hash(name) ^ attempt) & _PINNED == 0)


def shared_part(request_id: str) -> str:
    return request_id.partition("-")[0]


@dataclass(eq=False)
class LiveRequest:
    """One request in vLLM's scheduler."""

    submit: Submit
    tokens: list[int]  # the prompt and every output so far
    offset: int  # in the request's output
    arrived_ns: int
    admission: Admission | None  # as far as it is known, until it is reported
    loading_ns: int | None = None  # when its first load began
    scheduled_ns: int | None = None
    granted_ns: int | None = None  # when it was handed off
    pulled: bool = False  # whether its blocks hold a hand-off, which has the private groups too
    experts: bytes = b""  # rows that the client has yet to get
    places: dict[int, tuple[int, int]] = field(default_factory=dict)  # by block: its group and table entry

    @property
    def request(self) -> Request:
        return self.submit.request


class Frontend:
    def __init__(self, core: Any, settings: Settings | None, out: Outbox, layout: Layout) -> None:
        self.loop = EngineLoop(core, self.forward)
        self._out, self._layout = out, layout
        self._connector = hand_off_connector(settings) | {"engine_id": (settings or {}).get("engine_id")}
        self.harness = harness_for(self._connector)
        self.renews_leases = self.harness.renews_leases(self._connector)
        self._live: dict[str, LiveRequest] = {}
        self._names: dict[int, str] = {}  # of those, by attempt
        self._ended: Recent[str, LiveRequest] = Recent()
        self._by_shared_part: Recent[str, int] = Recent()
        self.attempts = ChainMap(self._live, self._ended)
        self.leases: Recent[str, TransferId] = Recent()  # by the id of the request on its prefill worker
        self.request_by_lease: Recent[TransferId, str] = Recent()  # for this worker's own leases

    def receive(self, message: Message) -> None:
        match message:
            case Submit():
                self.submit(message)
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
        first = int(shared_part(handoff.request_id)) if isinstance(handoff, VllmHandoff) else request.attempt
        request_id, tokens = request_name(first, request.attempt), [*request.prompt, *request.output]
        params: dict[str, Any] | None = None
        admission, experts = Admission(), b""
        if submit.prefill_only:
            params = self.harness.prefill_params(shared_part(request_id), self._connector)
        # A retry with more output has outgrown its hand-off.
        elif isinstance(handoff, VllmHandoff) and handoff.tokens == len(tokens):
            params = msgspec.json.decode(handoff.kv_transfer_params, type=dict)
            admission, experts = handoff.admission, handoff.experts
            self.leases.put(handoff.request_id, handoff.lease)
        sampling = SamplingParams(
            max_tokens=1 if submit.prefill_only else request.max_tokens - len(request.output),
            temperature=0,
            stop_token_ids=list(request.stop_tokens),
            extra_args=params and {"kv_transfer_params": params},
            routed_experts_prompt_start=self._first_row(request, experts),
        )
        self._live[request_id] = LiveRequest(submit, tokens, len(request.output), self._out.now_ns, admission)
        self._live[request_id].experts = experts
        self._names[request.attempt] = request_id
        self._by_shared_part.put(shared_part(request_id), request.id)

        def added(vllm_request: Any) -> None:
            del tokens[
                vllm_request.num_tokens :
            ]  # a connector may leave the prompt's end to the decode worker

        self.loop.add(request_id, tokens, sampling, added)
        if submit.refuse:  # as vLLM's server does, so that its connector lets the prefill worker know
            self._finish(request_id, "error", f"{self._out.me} refused it")

    def forward(self, output: Any) -> None:
        """Pass on an `EngineCoreOutput`."""
        request_id, reason = output.request_id, output.finish_reason
        if not (attempt := self._live.get(request_id)):  # the server drops what comes after an abort
            return
        if output.prefill_stats:
            self._admitted(attempt, output.prefill_stats)
        if output.routed_experts is not None and attempt.request.experts_from is not None:
            attempt.experts += rows_of(output.routed_experts, self._layout)
        if reason == FinishReason.ERROR:
            self._end(request_id, "error", "its load failed")
        elif attempt.submit.prefill_only:  # the decode worker samples the first token again
            self._end(request_id, "handoff", handoff=self._hand_off(request_id, output.kv_transfer_params))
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
                self._end(request_id, "stop" if reason == FinishReason.STOP else "length")

    def request_in(self, text: str) -> int | None:
        """The request whose name or transfer id is in the text."""
        return next(
            (
                self._by_shared_part[part]
                for part in re.findall(r"\b\d{6}\b", text)
                if part in self._by_shared_part
            ),
            None,
        )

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

    def _hand_off(self, request_id: str, returned: dict[str, Any] | None) -> Handoff:
        attempt, lease = self.attempts[request_id], self._out.next_transfer()
        params = self.harness.decode_params(shared_part(request_id), returned, self._connector)
        attempt.granted_ns = self._out.now_ns
        self.leases.put(request_id, lease)
        self.request_by_lease.put(lease, request_id)
        return VllmHandoff(
            lease=lease,
            request=attempt.request.id,
            tokens=len(attempt.request.prompt) + attempt.offset,
            tables=tuple(map(tuple, params.get("remote_block_ids") or ())),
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
        else:
            self.loop.abort(request_id)
        self._end(request_id, finish, error)

    def _end(self, request_id: str, finish: Finish, error: str = "", handoff: Handoff | None = None) -> None:
        self._send(self.attempts[request_id], finish=finish, error=error, handoff=handoff)
        if attempt := self._live.pop(request_id, None):
            del self._names[attempt.request.attempt]
            self._ended.put(request_id, attempt)

    def _send(self, attempt: LiveRequest, **fields: Any) -> None:
        self._out.outputs.append(Output(attempt.request.attempt, attempt.offset, **fields))
