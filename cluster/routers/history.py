"""What happened to each call: at the client, on its legs and in the engines.

A router may change every id and header, so legs and engines' requests are matched to calls by their prompts.
"""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal

from cluster.protocol.ids import Role
from cluster.routers.client import Json, Reply
from cluster.routers.notes import Arrived, Ended, Misread, Note, Read, Released, Started
from cluster.routers.words import tokens_of

Prompt = tuple[int, ...]
Trouble = Literal["refused", "reset", "killed"]

DIRECT = "kvrig-direct"
"""In the id of a request that the suite sends straight to a server."""


@dataclass(eq=False)
class Leg:
    """One request from the router to a server."""

    worker: str
    role: Role
    path: str
    headers: dict[str, str]
    body: Json
    reply: Reply = field(default_factory=Reply)  # the server's
    is_open: bool = True
    forwarded: bool = False
    delivered: bool = False  # the router was sent the whole reply
    repeated: bool = False
    trouble: Trouble | None = None

    @property
    def hand_off(self) -> Json:
        """The one that it carries."""
        return _hand_off_in(self.body)

    @property
    def returned_hand_off(self) -> Json:
        return next(filter(None, map(_hand_off_in, self.reply.events)), {})


@dataclass(eq=False)
class EngineRequest:
    """A call has one on each engine for each prompt and choice."""

    worker: str
    arrival: Arrived
    call: "Call | None"
    first_position: int | None = None
    read_ns: int | None = None
    misread: Misread | None = None
    tokens: int = 0
    ended: bool = False


@dataclass(eq=False)
class Lease:
    name: str
    holder: EngineRequest
    state: Literal["held", "released", "expired", "lost"] = "held"
    released_ns: int | None = None


@dataclass(eq=False)
class Call:
    """One request from a client to the router."""

    path: str
    body: Json
    headers: dict[str, str] = field(default_factory=dict)
    may_fail: bool = False  # a fault has struck it, or the router may still be recovering from one
    index: int | None = None  # in the workload
    reply: Reply = field(default_factory=Reply)
    reference: Reply | None = None  # of one server, with no router
    end: Literal["replied", "hung-up", "no-progress"] | None = None
    waited_for_a_server: bool = False  # when the client gave up
    legs: list[Leg] = field(default_factory=list)
    requests: list[EngineRequest] = field(default_factory=list)
    leases: list[Lease] = field(default_factory=list)

    @property
    def prompts(self) -> list[Prompt]:
        return prompts_in(self.body)

    @property
    def fans_out(self) -> bool:
        return len(self.prompts) * int(self.body.get("n", 1)) > 1

    @property
    def is_with_a_server(self) -> bool:
        return any(leg.is_open for leg in self.legs) or not all(each.ended for each in self.requests)

    @property
    def is_quiet(self) -> bool:
        return self.end is not None and not self.is_with_a_server

    @property
    def holds_a_lease(self) -> bool:
        return any(lease.state == "held" for lease in self.leases)

    def legs_with(self, lease: str) -> list[Leg]:
        return [leg for leg in self.legs if leg.hand_off.get("remote_request_id") == lease]


class History:
    def __init__(self) -> None:
        self.calls: dict[Prompt, Call] = {}  # the latest that has the prompt
        self.leases: dict[str, Lease] = {}
        self.requests: dict[tuple[str, str], EngineRequest] = {}  # by worker and name
        self.on_lease: Callable[[Lease], object] = lambda _: None
        self._changed = asyncio.Event()

    def changed(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    async def until(self, condition: Callable[[], object], limit_s: float | None = None) -> bool:
        with suppress(TimeoutError):
            async with asyncio.timeout(limit_s):
                while not condition():
                    await self._changed.wait()
        return bool(condition())

    def add(self, call: Call) -> None:
        self.calls |= dict.fromkeys(call.prompts, call)

    def call_of(self, body: Json) -> Call | None:
        """A leg that only gives a hand-off back may have any prompt."""
        by_prompt = next(filter(None, map(self.calls.get, prompts_in(body))), None)
        return by_prompt or self._owner(_hand_off_in(body).get("remote_request_id"))

    def note(self, worker: str, note: Note) -> None:
        match note:
            case Arrived(name, prompt, _, lease):
                call = None if DIRECT in name else self.calls.get(prompt) or self._owner(lease)
                self.requests[worker, name] = request = EngineRequest(worker, note, call)
                if call:
                    call.requests.append(request)
            case Started(name, position):
                self.requests[worker, name].first_position = position
            case Read(name, at_ns):
                self.requests[worker, name].read_ns = at_ns
            case Misread(name):
                self.requests[worker, name].misread = note
            case Ended(name, tokens, leased):
                request = self.requests[worker, name]
                request.tokens, request.ended = tokens, True
                if leased:
                    self._lease(Lease(name, request))
            case Released(name, at_ns) if name in self.leases and self.leases[name].state == "held":
                self.leases[name].state, self.leases[name].released_ns = "released", at_ns
        self.changed()

    def worker_died(self, worker: str) -> None:
        for request in self.requests.values():
            request.ended |= request.worker == worker
        for lease in self.held_leases():
            if lease.holder.worker == worker:
                lease.state = "lost"
        self.changed()

    def held_leases(self) -> Iterator[Lease]:
        return (lease for lease in self.leases.values() if lease.state == "held")

    def _lease(self, lease: Lease) -> None:
        self.leases[lease.name] = lease
        if lease.holder.call:
            lease.holder.call.leases.append(lease)
        self.on_lease(lease)

    def _owner(self, lease: object) -> Call | None:
        return self.leases[lease].holder.call if isinstance(lease, str) and lease in self.leases else None


def prompts_in(body: Json) -> list[Prompt]:
    """Of a completion or a chat, as text or as token ids."""
    prompt: Any = body.get("prompt") or body.get("token_ids") or str(body.get("messages", ""))
    several = isinstance(prompt, list) and not isinstance(prompt[0], int)
    return [
        tuple(each) if isinstance(each, list) and isinstance(each[0], int) else tokens_of(str(each))
        for each in (prompt if several else [prompt])
        if each
    ]


def _hand_off_in(body: Json) -> Json:
    params = body.get("kv_transfer_params")
    return params if isinstance(params, dict) and params.get("do_remote_prefill") else {}
