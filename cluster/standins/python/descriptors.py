"""Event file descriptors, with which a thread wakes another that waits in a poll."""

import os
import posix
import select
import sys
from functools import cache
from typing import Any

from cluster.standins.patching import simulate
from cluster.standins.world import polled, this_thread, unsupported, wait_until

_FIRST = 1 << 30  # above every real descriptor, so that a finalizer that closes one does no harm


class Counters(dict[int, int]):
    """Each event descriptor's value."""


def _counters() -> Counters:
    return this_thread().process.world.shared(Counters)


def eventfd(value: int, flags: int = 0) -> int:
    if not flags & os.O_NONBLOCK:
        unsupported("a blocking eventfd")
    descriptor = _FIRST + len(_counters())
    _counters()[descriptor] = value
    return descriptor


def eventfd_write(descriptor: int, value: int) -> None:
    _counters()[descriptor] = _counters().get(descriptor, 0) + value


def eventfd_read(descriptor: int) -> int:
    value, _counters()[descriptor] = _counters().get(descriptor, 0), 0
    if not value:
        polled()
        raise BlockingIOError
    return value


def close_descriptor(descriptor: int) -> None:
    if descriptor < _FIRST:
        posix.close(descriptor)


class Descriptor:
    """One that is polled. It can be asked from any thread."""

    def __init__(self, descriptor: Any) -> None:
        self._number = descriptor if isinstance(descriptor, int) else descriptor.fileno()
        self._counters = _counters()
        if self._number not in self._counters:
            unsupported("polling a file descriptor that is no eventfd")

    def events(self) -> int:
        return select.POLLIN if self._counters[self._number] else 0


class Poll:
    def __init__(self) -> None:
        self._watched: dict[int, Descriptor] = {}

    def register(self, descriptor: int, events: int = select.POLLIN) -> None:
        self._watched[descriptor] = Descriptor(descriptor)

    def unregister(self, descriptor: int) -> None:
        del self._watched[descriptor]

    def poll(self, timeout_ms: float | None = None) -> list[tuple[int, int]]:
        wait_until(self._ready, None if timeout_ms is None or timeout_ms < 0 else timeout_ms / 1000)
        return self._ready()

    def _ready(self) -> list[tuple[int, int]]:
        return [(number, events) for number, each in self._watched.items() if (events := each.events())]


@cache
def install_descriptors() -> None:
    if sys.platform == "linux":
        simulate(
            {
                "os:eventfd": eventfd,
                "os:eventfd_read": eventfd_read,
                "os:eventfd_write": eventfd_write,
                "os:close": close_descriptor,
                "select:poll": Poll,
            }
        )
