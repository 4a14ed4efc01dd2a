"""When each request of a workload is sent, and which faults it carries."""

import hashlib
import heapq
from collections import Counter
from collections.abc import Iterator, Sequence
from math import inf

from cluster.protocol.config import Config
from cluster.protocol.faults import Fault
from cluster.protocol.workload import WorkItem, Workload


class Arrivals:
    """Passes run one after another: the next begins when every request of this one has ended."""

    def __init__(self, workload: Workload, items: Sequence[WorkItem]) -> None:
        self.total = len(items) * workload.passes
        self.pass_number = 0
        self.began_ns = 0
        self._items = items
        self._passes = workload.passes
        self._concurrency = workload.concurrency
        others = {index for item in items for index in item.other_choices}
        self._order = [index for index, item in enumerate(items) if not (item.waits_for or index in others)]
        if not self._concurrency:
            self._order.sort(key=lambda index: items[index].at_ns)
        self._place = 0
        self._waiters: dict[int, list[int]] = {}  # by index: those that wait for it to end
        self._ended_for = Counter[int]()  # by waiter: how many of those that it waits for have ended
        self._thinking: list[tuple[int, int]] = []  # a heap of those that wait out their delay, by its end
        for index, item in enumerate(items):
            for awaited in item.waits_for:
                self._waiters.setdefault(awaited, []).append(index)

    @property
    def next_ns(self) -> int | None:
        """The next planned arrival, unless it waits for requests to end."""
        if self._concurrency or self._place == len(self._order):
            return None
        return self.began_ns + self._items[self._order[self._place]].at_ns

    def ended(self, index: int, now_ns: int) -> list[int]:
        """Returns the delays of the requests that were waiting only for this one."""
        delays_ns = []
        for waiter in self._waiters.get(index, ()):
            self._ended_for[waiter] += 1
            if self._ended_for[waiter] == len((item := self._items[waiter]).waits_for):
                del self._ended_for[waiter]
                heapq.heappush(self._thinking, (now_ns + item.delay_ns, waiter))
                delays_ns.append(item.delay_ns)
        return delays_ns

    def due(self, now_ns: int, open_requests: int) -> Iterator[tuple[int, int, int]]:
        """The pass, index and arrival time of each request to send now, less its other choices."""
        busy_clients = open_requests + len(self._thinking)
        while self._thinking and self._thinking[0][0] <= now_ns:
            due_ns, index = heapq.heappop(self._thinking)
            yield self.pass_number, index, due_ns
        if self._place == len(self._order) and not busy_clients and self.pass_number + 1 < self._passes:
            self.pass_number, self._place, self.began_ns = self.pass_number + 1, 0, now_ns
        while self._place < len(self._order):
            planned_ns = self.next_ns
            if busy_clients >= (self._concurrency or inf) or (planned_ns is not None and planned_ns > now_ns):
                return
            self._place += 1
            busy_clients += 1
            yield self.pass_number, self._order[self._place - 1], now_ns if planned_ns is None else planned_ns


def draw(*key: object) -> float:
    """A number in [0, 1) that depends on the key alone, so adding a fault or request moves no other."""
    digest = hashlib.blake2b(repr(key).encode(), digest_size=8).digest()
    return (int.from_bytes(digest) >> 11) / 2**53


def faults_for(config: Config, request: int, index: int) -> tuple[tuple[int, Fault], ...]:
    return tuple(
        (number, fault)
        for number, fault in enumerate(config.faults)
        if fault.request in (None, index)
        and (fault.rate is None or draw(config.seed, number, request) < fault.rate)
    )
