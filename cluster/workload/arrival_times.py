"""When requests arrive: as recorded, at a rate, or all at once."""

import random
from collections.abc import Sequence
from itertools import accumulate

from cluster.protocol.config import Config
from cluster.protocol.errors import InputError


def arrival_times(config: Config, count: int, recorded_ns: Sequence[int] | None = None) -> list[int]:
    """In nanoseconds. A rate stretches recorded times, so that their bursts keep their shape."""
    workload = config.workload
    rate = workload.rate or (workload.synthetic and workload.synthetic.rate)
    if workload.burstiness != 1 and (not rate or recorded_ns):
        raise InputError("workload.burstiness shapes drawn arrivals: it needs a rate, and no recorded times")
    times: Sequence[float]
    if recorded_ns and recorded_ns[-1] > recorded_ns[0]:
        gaps_in_window = sum(time >= 0 for time in recorded_ns) - 1  # a warm-up's times are negative
        stretch = gaps_in_window / rate * 1e9 / recorded_ns[-1] if rate and recorded_ns[-1] else 1
        times = [time * stretch for time in recorded_ns]
    elif rate:
        rng, shape = random.Random(f"arrivals {config.seed}"), workload.burstiness
        gaps = (rng.gammavariate(shape, 1 / shape) * 1e9 / rate for _ in range(count - 1))
        times = list(accumulate(gaps, initial=0))
    else:
        times = [0] * count
    return [round(time * workload.time_scale) for time in times]


def turn_time(config: Config, start_ns: int, turn: int) -> int:
    return start_ns + round(turn * config.workload.think_s * 1e9)
