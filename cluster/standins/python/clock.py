"""Virtual time, and randomness that repeats."""

import random
from collections.abc import Callable
from functools import cache
from typing import Any

from cluster.standins.patching import simulate
from cluster.standins.world import polled, this_thread, wait_until

_EPOCH_NS = 1_800_001_000 * 10**9
_DRAWS = "random randint randrange uniform choice choices sample shuffle getrandbits"


def monotonic_ns() -> int:
    polled()
    process = this_thread().process
    return process.uptime_ns + process.world.now_ns


def monotonic() -> float:
    return monotonic_ns() / 1e9


def wall_time_ns() -> int:
    polled()
    process = this_thread().process
    rank = this_thread().rank
    return _EPOCH_NS + process.skew_ns + (rank.skew_ns if rank else 0) + process.world.now_ns


def wall_time() -> float:
    return wall_time_ns() / 1e9


def sleep(seconds: float) -> None:
    if seconds < 0:
        raise ValueError("sleep length must be non-negative")
    wait_until(None, seconds)


def random_bytes(count: int) -> bytes:
    return this_thread().process.random.randbytes(count)


def _generator() -> random.Random:
    thread = this_thread()
    return (thread.rank and thread.rank.random) or thread.process.random


def seeded(name: str) -> Callable[..., Any]:
    """A function of the `random` module, on the generator of the process that calls it."""
    method = getattr(random.Random, name)
    return lambda *arguments, **keywords: method(_generator(), *arguments, **keywords)


@cache
def install_clock() -> None:
    simulate(
        {
            "time:time": wall_time,
            "time:time_ns": wall_time_ns,
            "time:monotonic": monotonic,
            "time:monotonic_ns": monotonic_ns,
            "time:perf_counter": monotonic,
            "time:perf_counter_ns": monotonic_ns,
            "time:sleep": sleep,
            "os:urandom": random_bytes,  # and with it `uuid4` and `secrets`
            **{f"random:{name}": seeded(name) for name in _DRAWS.split()},
        }
    )
