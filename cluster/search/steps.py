"""Lists what happened in a run as steps, in one small vocabulary.

Finding ids, stories and the corpus all read these steps, so they work alike for every subject.
"""

from collections.abc import Iterable, Iterator, Sequence

from msgspec import Struct
from msgspec.structs import asdict

from cluster.protocol.commands import (
    Admitted,
    Cached,
    Copy,
    Evicted,
    Expired,
    Forward,
    Freed,
    LoadEnded,
    PeerWrite,
    PeerWriteEnded,
    Poll,
    Preempted,
    Published,
    Send,
    Served,
    SetTimer,
    Stray,
    Zero,
)
from cluster.protocol.config import Config
from cluster.protocol.events import ComputeDone, CopyDone, Received, TimerFired, WorkerLost
from cluster.protocol.faults import StruckCall
from cluster.protocol.ids import DRIVER, Address, Memory
from cluster.protocol.messages import (
    Fired,
    Message,
    Outputs,
    PeerDied,
    PushDone,
    PushRequest,
    Release,
    Released,
    Submit,
)
from cluster.protocol.workload import Choice

OPERATIONS = frozenset(["zero", "forward", "load", "restore", "store", "push", "awaited-push"])
"""The steps that start a memory operation. A `load` reads a peer, and a `restore` the offload tier."""

FILLS = ("load", "restore", "awaited-push")
"""Those that bring KV into a worker's pool."""

_SILENT = frozenset([SetTimer, TimerFired, Cached, Published, Poll])  # most of a run


class Step(Struct, gc=False):
    at_ns: int
    worker: Address
    what: str
    requests: tuple[int, ...]
    detail: object  # the command, message or event
    end: "Step | None" = None  # of an operation: the `done` or `failed` step, once the worker has heard
    place: int = 0  # in the list of steps


class StepReader:
    def __init__(self, config: Config) -> None:
        self.steps: list[Step] = []
        self._faults = config.faults
        self._now_ns, self._who = 0, DRIVER
        self._requests: dict[object, tuple[int, ...]] = {}  # by attempt, lease or load
        self._running: dict[tuple[Address, object], Step] = {}

    def read(self, now_ns: int, who: Address, items: Sequence[object]) -> None:
        self._now_ns, self._who = now_ns, who
        for item in items:
            if type(item) is Send:
                self._sent(item.message)
            elif type(item) is Received:
                self._received(item.message)
            elif type(item) not in _SILENT:
                self._other(item)

    def _other(self, item: object) -> None:
        match item:
            case ComputeDone(op):
                self._end(op, True, item)
            case Forward(op, chunks):
                self._begin(op, "forward", [chunk.request.id for chunk in chunks], item)
            case Freed() | Evicted():
                self._gather(item)
            case Zero(op, _, owners):
                self._begin(op, "zero", list(dict(owners)), item)
            case Admitted(attempt):
                self._add("admitted", self._of(attempt), item)
            case Copy(transfer=transfer, op=op):
                self._requests[transfer] = (item.request,)
                self._begin(transfer if op is None else op, self._name(item), [item.request], item)
            case CopyDone(transfer, ok):
                self._end(transfer, ok, item)
            case LoadEnded(load, ok):
                self._add("loaded" if ok else "not-loaded", self._of(load), item)
            case Served(_, request, blocks) if blocks:
                self._add("hit", (request.id,), item)
            case Preempted(attempt):
                self._add("preempted", self._of(attempt), item)
            case PeerWrite(copy):
                self._begin(copy.transfer, "awaited-push", [copy.request], copy)
            case PeerWriteEnded(transfer):
                self._end(transfer, True, item)
            case Stray(_, transfer):
                self._add("stray", self._of(transfer), item)
            case Expired(lease):
                self._add("expired", self._of(lease), item)
            case Fired(index, _, call) if call:
                self._add("fault", (), StruckCall(**asdict(self._faults[index]), call=call))
            case Fired(index, request):
                self._add("fault", (request,) if request >= 0 else (), self._faults[index])
            case WorkerLost():
                self._add("dead", (), item)

    def _gather(self, item: Freed | Evicted) -> None:
        last = self.steps[-1]
        if last.worker == self._who and last.at_ns == self._now_ns and isinstance(last.detail, type(item)):
            last.detail = type(item)(last.detail.blocks + item.blocks)
        else:
            self._add("freed" if isinstance(item, Freed) else "evicted", (), item)

    def _received(self, message: Message) -> None:
        match message:
            case Submit(request=request) | PushRequest(request=request):
                self._requests[request.attempt] = (request.id,)
                if isinstance(message, PushRequest):
                    self._requests[message.load] = (request.id,)
                self._add("arrived", (request.id,), message)
            case PushDone(load=load, ok=ok):
                self._end(load, ok, message)
            case Released(load, held, resend=False):
                self._add("confirmed" if held else "unconfirmed", self._of(load), message)
            case PeerDied():
                self._add("peer-died", (), message)
            case Release(lease, resend=False):
                self._add("released", self._of(lease), message)

    def _sent(self, message: Message) -> None:
        match message:
            case Outputs(outputs):
                for output in outputs:
                    if output.handoff:
                        self._requests[output.handoff.lease] = self._of(output.attempt)
                    if output.finish:
                        self._add("ended", self._of(output.attempt), output)
            case PushRequest(load=load, request=request):
                self._requests[load] = (request.id,)
                self._begin(load, "awaited-push", [request.id], message)
            case PushDone(load=load, resend=False):
                self._add("ended", self._of(load), message)

    def _name(self, copy: Copy) -> str:
        if copy.target == Memory(self._who):
            return "restore" if copy.source.tier == "host" else "load"
        return "store" if copy.target.tier == "host" else "push"

    def _of(self, key: object) -> tuple[int, ...]:
        return self._requests.get(key, ())

    def _begin(self, key: object, what: str, requests: list[int], detail: object) -> None:
        self._running[self._who, key] = self._add(what, tuple(requests), detail)

    def _end(self, key: object, ok: bool, detail: object) -> None:
        if began := self._running.pop((self._who, key), None):
            began.end = self._add(f"{began.what}-{'done' if ok else 'failed'}", began.requests, detail)
        else:
            self._add("reported-again", self._of(key), detail)

    def _add(self, what: str, requests: tuple[int, ...], detail: object) -> Step:
        step = Step(self._now_ns, self._who, what, requests, detail, None, len(self.steps))
        self.steps.append(step)
        return step


def choice_of(latest_first: Iterable[Step]) -> Choice | None:
    """Of one request's steps: which choice it is, if it last arrived as one of several."""
    arrivals = (step.detail for step in latest_first if step.what == "arrived")
    return next((each.choice for each in arrivals if isinstance(each, Submit)), None)


def steps_of(steps: Sequence[Step], request: int | None, worker: str | None = None) -> Iterator[Step]:
    """One request's steps, latest first: on that worker, or on any."""
    return (s for s in reversed(steps) if request in s.requests and worker in (None, s.worker.name))
