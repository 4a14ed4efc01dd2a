"""Turns the deployments that meet an SLO on one window into an answer that holds on all, and its range."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from cluster.experiments.sweep.gpu_search import Deployment, Misses, Search

_MOST_GROWTH = 3  # a deployment that misses with this many times its GPUs is not short of workers
_STEPS_TO_DOUBLE = 16


class Plan(NamedTuple):
    """`low` and `high` are the answers if steps are quicker or slower than predicted, by the error."""

    best: Deployment | None
    low: Deployment | None = None
    high: Deployment | None = None


class RangeSearch:
    def __init__(self, windows: int, attainment: float, max_gpus: int) -> None:
        self._windows = list(range(windows))  # whichever a deployment missed last comes first
        self._attainment, self._max_gpus = attainment, max_gpus

    def run(self, holding: Iterable[Deployment], error: float | None) -> Search[Plan]:
        waiting = {each: min(self._max_gpus, _MOST_GROWTH * each.gpus) for each in holding}
        best = yield from self._cheapest(waiting, 1)
        if best is None or error is None:
            return Plan(best)
        low = yield from self._trimmed(best, 1 / (1 + error))
        waiting[best] = min(self._max_gpus, _MOST_GROWTH * best.gpus)
        return Plan(best, low, (yield from self._cheapest(waiting, 1 + error)))

    def _cheapest(self, waiting: dict[Deployment, int], scale: float) -> Search[Deployment | None]:
        """Grows the cheapest until one holds. `waiting` has the most GPUs that each may grow to."""
        while waiting:
            first = min(waiting, key=lambda each: each.gpus)
            if (misses := (yield from self._first_miss(first, scale))) is None:
                return first
            most = waiting.pop(first)
            role = "colocated" if first.colocated else "prefill" if misses.ttft >= misses.tpot else "decode"
            if (grown := _resized(first, role, +1)).gpus <= most:
                waiting.setdefault(grown, most)
        return None

    def _trimmed(self, deployment: Deployment, scale: float) -> Search[Deployment]:
        for role in _roles(deployment):
            while getattr(deployment, role) > 1:
                smaller = _resized(deployment, role, -1)
                if (yield from self._first_miss(smaller, scale)) is not None:
                    break
                deployment = smaller
        return deployment

    def _first_miss(self, deployment: Deployment, scale: float) -> Search[Misses | None]:
        """None if it meets the SLO on every window."""
        for window in self._windows:
            (misses,) = yield [deployment._replace(window=window, step_scale=scale)]
            if not misses.within(self._attainment):
                self._windows.sort(key=lambda each: each != window)
                return misses
        return None


def _roles(deployment: Deployment) -> Iterator[str]:
    return (role for role in ("colocated", "prefill", "decode") if getattr(deployment, role))


def _resized(deployment: Deployment, role: str, direction: int) -> Deployment:
    count = getattr(deployment, role)
    return deployment._replace(**{role: count + direction * max(1, count // _STEPS_TO_DOUBLE)})
