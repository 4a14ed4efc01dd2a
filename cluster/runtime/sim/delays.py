"""Applies `cost.delays`: extra latency by sender, receiver, kind of message and request."""

from collections.abc import Callable, Iterator, Sequence

from cluster.protocol.config import Config
from cluster.protocol.cost import Delay
from cluster.protocol.events import HeldUp
from cluster.protocol.ids import Address
from cluster.protocol.messages import Message, Outputs, PushRequest, Submit
from cluster.protocol.recent import Recent


class Delays:
    def __init__(self, config: Config, requests_per_pass: int, on_late: Callable[[HeldUp], None]) -> None:
        self._on_late = on_late
        self._delays, self._requests_per_pass = config.cost.delays, requests_per_pass
        self._requests: Recent[object, int] = Recent()  # by attempt, lease or load
        self._last_ns: dict[tuple[Address, Address], int] = {}

    def arrival_ns(self, sender: Address, to: Address, messages: Sequence[Message], usual_ns: int) -> int:
        """Messages between two parties stay in order."""
        subjects = [(type(message).__name__.lower(), set(self._about(message))) for message in messages]
        extra_ms = sum(
            delay.ms
            for delay in self._delays
            if _names(delay.sender, sender)
            and _names(delay.receiver, to)
            and any(_covers(delay, *subject) for subject in subjects)
        )
        arrival_ns = max(usual_ns + round(extra_ms * 1e6), self._last_ns.get((sender, to), 0))
        self._last_ns[sender, to] = arrival_ns
        if arrival_ns > usual_ns:
            for message, (_, requests) in zip(messages, subjects, strict=True):
                self._on_late(HeldUp(message, frozenset(requests), usual_ns, arrival_ns))
        return arrival_ns

    def _about(self, message: Message) -> Iterator[int]:
        """The workload's requests that it concerns. Most messages name only an attempt or a transfer."""
        if isinstance(message, (Submit, PushRequest)):
            self._requests.put(message.request.attempt, message.request.id % self._requests_per_pass)
        for part in message.outputs if isinstance(message, Outputs) else [message]:
            keys = [getattr(part, name, None) for name in ("attempt", "lease", "load")]
            if isinstance(part, (Submit, PushRequest)):
                keys.append(part.request.attempt)
            if handoff := getattr(part, "handoff", None):
                keys.append(handoff.lease)
            if known := [self._requests[key] for key in keys if key in self._requests]:
                for key in filter(None, keys):
                    self._requests.put(key, known[0])
                yield known[0]


def _names(name: str | None, party: Address) -> bool:
    return name in (None, party.name, party.name.partition("-")[0])


def _covers(delay: Delay, kind: str, requests: set[int]) -> bool:
    return (delay.message or kind).replace("_", "") == kind and delay.request in (None, *requests)
