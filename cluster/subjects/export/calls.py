"""Follows each request through the engine's and the connector's own functions, line by line."""

import linecache
import sys
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from enum import Enum
from types import CodeType, FrameType
from typing import Any

from cluster.protocol.commands import Command, Send
from cluster.protocol.events import Event
from cluster.protocol.ids import Address
from cluster.protocol.messages import Found
from cluster.protocol.subject import Replay
from cluster.standins.host import Host
from cluster.standins.patching import watching
from cluster.standins.world import current
from cluster.subjects.hosted.host import SimHost
from cluster.subjects.hosted.node import HostedNode, HostedNodes

_SMALL = 4  # members of a collection that is looked into, or shown
_MOST_LINES = 2_000_000  # to follow in a run; a livelock only repeats itself after that
_COLLECTIONS = (list, tuple, set, frozenset, dict)


@dataclass
class Call:
    """One call of a function, as far as it had a request in its variables."""

    at_ns: int
    worker: str
    code: CodeType
    requests: set[int] = field(default_factory=set)
    lines: set[int] = field(default_factory=set)
    end: str = ""  # how it ended, in words


def calls_in(replay: Replay, files: Collection[str]) -> list[Call]:
    """Those up to the first violation, in the order in which they first met a request."""
    tracer = _Tracer(files)

    def close(real: Any, node: HostedNode) -> None:
        tracer.stop()
        real(node)

    def turn_ended(now_ns: int, who: Address, events: Sequence[Event], commands: list[Command]) -> None:
        if any(isinstance(each, Send) and isinstance(each.message, Found) for each in commands):
            tracer.stop()

    earlier = sys.gettrace()
    with watching({(HostedNode, "close"): close}):
        sys.settrace(tracer.called)
        try:
            replay(turn_ended)
        finally:
            sys.settrace(earlier)
    return tracer.calls


class _Tracer:
    def __init__(self, files: Collection[str]) -> None:
        self.calls: list[Call] = []
        self.open: dict[FrameType, _Frame] = {}
        self.lines_left = _MOST_LINES
        self._files = files

    def called(self, frame: FrameType, *_: object) -> Any:
        code = frame.f_code
        if self.lines_left <= 0 or code.co_filename not in self._files or not code.co_name.isidentifier():
            return None
        thread = current()
        host = thread.process.attached.get(Host) if thread else None
        if not isinstance(host, SimHost):
            return None
        node = host.process.world.shared(HostedNodes)[host.out.me]
        if not node.events_seen:  # it is being built
            return None
        self.open[frame] = _Frame(self, node, code)
        return self.open[frame].event

    def stop(self) -> None:
        for frame, each in self.open.items() if self.lines_left > 0 else ():
            each.note(frame, f"is still at line {frame.f_lineno}")
        self.lines_left = 0
        self.open.clear()


class _Frame:
    """A loop may serve another request in each round, so its variables are read at the end of each."""

    def __init__(self, tracer: _Tracer, node: HostedNode, code: CodeType) -> None:
        self._tracer, self._node, self._code = tracer, node, code
        self._lines: list[int] = []
        self._call: Call | None = None
        self._raised = ""

    def event(self, frame: FrameType, event: str, value: Any) -> Any:
        if self._tracer.lines_left <= 0:
            return None
        if event == "line":
            self._tracer.lines_left -= 1
            if self._lines and frame.f_lineno < self._lines[-1] and _begins_a_round(frame):
                self.note(frame)
            self._lines.append(frame.f_lineno)
            self._raised = ""
        elif event == "exception":
            self._raised = f"raises `{value[0].__name__}`"
        elif event == "return":
            shown = None if value is None else _shown(value)
            self.note(frame, self._raised or (f"returns `{shown}`" if shown else ""))
            self._tracer.open.pop(frame, None)
        return self.event

    def note(self, frame: FrameType, end: str = "") -> None:
        lines, self._lines = self._lines, []
        values = list(frame.f_locals.values())
        members = [each for v in values if type(v) in _COLLECTIONS and len(v) <= _SMALL for each in v]
        requests = {n for n in map(self._node.request_named, values) if n is not None}
        if not (requests := requests or {n for n in map(self._node.request_named, members) if n is not None}):
            return
        now_ns = self._node.out.now_ns
        if not self._call or (self._call.requests, self._call.at_ns) != (requests, now_ns):
            self._call = Call(now_ns, self._node.out.me.name, self._code, requests)
            self._tracer.calls.append(self._call)
        self._call.lines.update(lines)
        self._call.end = end


def _begins_a_round(frame: FrameType) -> bool:
    """A statement that spans lines also goes back to its first."""
    return linecache.getline(frame.f_code.co_filename, frame.f_lineno).lstrip().startswith(("for ", "while "))


def _shown(value: object) -> str:
    """Flags and counts, which decide what the caller does. No text, since that may be a user's secret."""
    if value is None or isinstance(value, bool | int | Enum):
        return value.name if isinstance(value, Enum) else repr(value)
    if type(value) is tuple and len(value) <= _SMALL:
        parts = [_shown(each) for each in value]
        return f"({', '.join(part or '...' for part in parts)})" if any(parts) else ""
    return repr(value) if type(value) in _COLLECTIONS and not value else ""
