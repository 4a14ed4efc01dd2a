"""The thread that writes a live worker's routed experts into its store."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from cluster.engine.stores.experts.store import Writer


class BackgroundWriter(Writer):
    """The caller waits only when the queue is full. A failed write is raised by every later call."""

    def __init__(self, most_queued: int = 64) -> None:
        self._most_queued = most_queued
        self._thread = ThreadPoolExecutor(1, "experts-writer")
        self._queued: deque[Future[None]] = deque()

    def submit(self, write: Callable[[], None]) -> None:
        while self._queued and (self._queued[0].done() or len(self._queued) >= self._most_queued):
            self._finish_oldest()
        self._queued.append(self._thread.submit(write))

    def flush(self) -> None:
        while self._queued:
            self._finish_oldest()

    def close(self) -> None:
        self._thread.shutdown()
        self.flush()

    def _finish_oldest(self) -> None:
        self._queued[0].result()
        self._queued.popleft()
