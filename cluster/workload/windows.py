"""Finds the heavy stretches of a trace, from its load in bins of time."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

BIN_S = 10
SUSTAINED_S = 300  # long enough for a queue to show that a deployment is falling behind


class Window(NamedTuple):
    why: str
    start_s: float  # from the trace's earliest row
    duration_s: float


class Load:
    """By bin. `offset_s` is where bin 0 starts, since the first row of a file need not be its earliest."""

    def __init__(self) -> None:
        self.requests, self.tokens, self.output_tokens = Counter[int](), Counter[int](), Counter[int]()
        self.offset_s = 0.0

    def peak(
        self, bins: Counter[int], length_s: float, apart_from: Sequence[Window] = ()
    ) -> tuple[float, int]:
        """The start of the window that holds the most, to within a bin, and how much that is."""
        starts, width = sorted(bins), max(1, round(length_s / BIN_S))
        before = [0, *accumulate(bins[start] for start in starts)]
        windows = [
            (max(0, start * BIN_S + self.offset_s), before[bisect_left(starts, start + width)] - before[n])
            for n, start in enumerate(starts)
        ]
        free = [each for each in windows if all(abs(each[0] - w.start_s) >= length_s for w in apart_from)]
        return max(free, key=lambda each: each[1], default=(0, 0))

    def heavy_windows(self, length_s: float) -> list[Window]:
        """The busiest by tokens, and then those that may ask more of a deployment in some other way."""
        found: list[Window] = []
        for why, bins, apart in (
            ("the most tokens", self.tokens, False),
            ("the most output tokens", self.output_tokens, False),
            ("the most requests", self.requests, False),
            ("the next most tokens", self.tokens, True),
        ):
            start_s, amount = self.peak(bins, length_s, found if apart else ())
            if not found or (amount and all(abs(start_s - each.start_s) > length_s / 4 for each in found)):
                found.append(Window(why, start_s, length_s))
        span_s = (max(self.tokens, default=0) - min(self.tokens, default=0) + 1) * BIN_S
        if length_s < min(SUSTAINED_S, span_s):
            found.append(Window("the most tokens", self.peak(self.tokens, SUSTAINED_S)[0], SUSTAINED_S))
        return found
