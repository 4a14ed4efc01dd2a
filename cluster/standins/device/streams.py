"""Stand-ins for a device's streams and events, with torch's interface.

The default stream is the compute stream. Every other stream runs its copies beside it, one after another.
So the host runs ahead of the device, as it does on a GPU, and only an event orders two streams.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from cluster.standins.calls import library_call
from cluster.standins.host import Host, is_starting, move_at_once, this_host
from cluster.standins.world import polled, this_thread, wait_until


class StreamWork(NamedTuple):
    ready: Callable[[], bool]
    start: Callable[[], Callable[[], bool]]  # gives the test for its end


class Streams:
    """One worker's."""

    def __init__(self, host: Host) -> None:
        self.host, host.process.attached[Streams] = host, self
        self.all: list[Stream] = []  # by handle
        self.current: dict[int, Stream] = {}  # by thread, if it is not the default
        self.default = Stream(streams=self)

    def advance(self) -> None:
        while any([stream.advance() for stream in self.all]):  # noqa: C419 (each gets its turn)
            pass


def _streams() -> Streams:
    streams: Streams = this_thread().process.attached[Streams]
    return streams


class Stream:
    device, device_index = "cpu", 0

    def __init__(self, *_: object, streams: Streams | None = None, **__: object) -> None:
        self._streams = streams or _streams()
        self.cuda_stream = self.stream_id = len(self._streams.all)
        self._streams.all.append(self)
        self.queued = self.ended = 0
        self.before_next: Callable[[], None] | None = None  # queues work that was being gathered
        self._waiting: deque[StreamWork] = deque()
        self._running: deque[Callable[[], bool]] = deque()
        self._outer: list[Stream] = []

    @staticmethod
    def priority_range() -> tuple[int, int]:
        return 0, -1

    def __enter__(self) -> Stream:
        self._outer.append(current_stream())
        set_stream(self)
        return self

    def __exit__(self, *_: object) -> None:
        set_stream(self._outer.pop())

    def launch(self, issue: Callable[[], None]) -> None:
        """`issue` gives operations to the compute stream, once all that the stream waits for has ended."""

        def start() -> Callable[[], bool]:
            issue()
            return self._streams.host.end_of_kernels()

        self._put(StreamWork(lambda: True, start))

    def copy(
        self, sources: Sequence[int], targets: Sequence[int], sizes: Sequence[int], may_raise: bool = True
    ) -> None:
        if may_raise and self is not self._streams.default:  # an error on that one ends any engine
            library_call("copy on a stream", "stream", targets)
        batch = self._streams.host.plan_copy(sources, targets, sizes)

        def start() -> Callable[[], bool]:
            batch.start(may_fail=False)
            return lambda: batch.ok is not None

        if self is self._streams.default:
            self.launch(batch.start_as_kernel)
        else:
            self._put(StreamWork(lambda: True, start))

    def call(self, function: Callable[[], object]) -> None:
        """A kernel that touches no KV cache, and so takes no time: it runs once all before it has ended."""

        def start() -> Callable[[], bool]:
            function()
            return lambda: True

        self._put(StreamWork(self.mark(), start))

    def mark(self) -> Callable[[], bool]:
        """The test for the end of all that it has been given so far."""
        self._gather()
        count = self.queued
        return lambda: self.ended >= count

    def wait_event(self, event: StreamEvent) -> None:
        if not event.has_happened():
            self._put(StreamWork(event.has_happened, lambda: lambda: True))

    def wait_stream(self, other: Stream) -> None:
        self.wait_event(other.record_event())

    def record_event(self, event: StreamEvent | None = None) -> StreamEvent:
        event = event or StreamEvent()
        event.record(self)
        return event

    def query(self) -> bool:
        return self.record_event().query()

    def synchronize(self) -> None:
        wait_until(self.mark())

    def advance(self) -> bool:
        """Says whether any work ended. The compute stream keeps its own order, so it is given work early."""
        before = self.ended
        while True:
            while self._running and self._running[0]():
                self._running.popleft()
                self.ended += 1
            free = self is self._streams.default or not self._running
            if not (free and self._waiting and self._waiting[0].ready()):
                return self.ended > before
            self._running.append(self._waiting.popleft().start())

    def _gather(self) -> None:
        if gathered := self.before_next:
            self.before_next = None
            gathered()

    def _put(self, work: StreamWork) -> None:
        self._gather()
        self.queued += 1
        self._waiting.append(work)
        self.advance()


class StreamEvent:
    def __init__(self, *_: object, **__: object) -> None:
        self.has_happened: Callable[[], bool] = lambda: True

    def record(self, stream: Stream | None = None) -> None:
        self.has_happened = (stream or current_stream()).mark()

    def wait(self, stream: Stream | None = None) -> None:
        (stream or current_stream()).wait_event(self)

    def query(self) -> bool:
        polled()
        return self.has_happened()

    def synchronize(self) -> None:
        wait_until(self.has_happened)

    def elapsed_time(self, _: StreamEvent) -> float:
        return 1.0  # only statistics read it


def current_stream(*_: object, **__: object) -> Stream:
    streams = _streams()
    return streams.current.get(this_thread().ident, streams.default)


def default_stream(*_: object, **__: object) -> Stream:
    return _streams().default


def set_stream(stream: Stream) -> None:
    _streams().current[this_thread().ident] = stream


def use_stream(stream: Stream | None) -> Stream:
    return stream or current_stream()


def stream_by_handle(handle: int) -> Stream:
    return _streams().all[handle]


def synchronize(*_: Any, **__: Any) -> None:
    for stream in _streams().all:
        stream.synchronize()


def copy_and_wait(sources: Sequence[int], targets: Sequence[int], sizes: Sequence[int]) -> bool:
    """For native code that copies on no stream. Says whether all of it arrived."""
    if is_starting():
        move_at_once(sources, targets, sizes)
        return True
    copy = this_host().plan_copy(sources, targets, sizes).start()
    wait_until(lambda: copy.ok is not None)
    return bool(copy.ok)
