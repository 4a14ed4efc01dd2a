"""Chooses which deployments to try, on the way to the fewest GPUs that meet an SLO. It runs nothing itself.

It takes it that another worker never hurts. Each search is a generator: it yields the deployments that it
wants measured, is sent their misses, and so can be run side by side with others.
"""

from collections.abc import Callable, Generator, Mapping, Sequence
from math import ceil
from typing import Any, NamedTuple, TypeVar

from cluster.protocol.ids import Role

_ROUNDING = 1e-9
_BOTH_WAYS = 4  # this close to the least of each role, a split that fails grows on each side that misses


class Deployment(NamedTuple):
    colocated: int = 0
    prefill: int = 0
    decode: int = 0
    ranks: int = 1  # of a colocated or a prefill worker
    decode_ranks: int = 1
    prompts_only: bool = False  # a cheap run with no decoding, which sizes the prefill side
    window: int = 0  # of the trace's heavy ones
    step_scale: float = 1

    @property
    def as_asked(self) -> bool:
        return not (self.prompts_only or self.window or self.step_scale != 1)

    @property
    def gpus(self) -> int:
        return (self.colocated + self.prefill) * self.ranks + self.decode * self.decode_ranks

    def values(self) -> dict[str, Any]:
        if self.colocated:
            return {"workers": {"colocated": self.colocated}, "ranks": {"colocated": self.ranks}}
        return {
            "workers": {"prefill": self.prefill, "decode": self.decode},
            "ranks": {"prefill": self.ranks, "decode": self.decode_ranks},
        }


class Misses(NamedTuple):
    """Shares of the requests."""

    any: float
    ttft: float
    tpot: float
    overload: float  # the run's length over its arrival window

    def within(self, attainment: float) -> bool:
        return self.any <= 1 - attainment + _ROUNDING


_T = TypeVar("_T")
Search = Generator[list[Deployment], list[Misses], _T]


def side_by_side(searches: Sequence[Search[_T]]) -> Search[list[_T]]:
    results: dict[int, _T] = {}
    answers: dict[int, Any] = dict.fromkeys(range(len(searches)))
    while True:
        wanted = {}
        for index, answer in answers.items():
            try:
                wanted[index] = searches[index].send(answer)
            except StopIteration as end:
                results[index] = end.value
        if not wanted:
            return [results[index] for index in range(len(searches))]
        measured = iter((yield [deployment for each in wanted.values() for deployment in each]))
        answers = {index: [next(measured) for _ in each] for index, each in wanted.items()}


class GpuSearch:
    def __init__(self, ranks: Mapping[Role, Sequence[int]], attainment: float, max_gpus: int) -> None:
        self._ranks = ranks
        self._allowed = 1 - attainment + _ROUNDING
        self._most = max_gpus  # and later twice the best so far, which still shows the trade-off

    def run(self) -> Search[None]:
        yield from side_by_side([*map(self._colocated, self._ranks["colocated"]), self._split()])

    def _colocated(self, ranks: int) -> Search[None]:
        yield from self._fewest(lambda count: Deployment(colocated=count, ranks=ranks), "any")

    def _split(self) -> Search[None]:
        """Each role needs at least what it needs for its own target. From there, the cheapest goes first."""
        if not self._ranks["decode"]:
            return
        prefills = yield from side_by_side([self._prefill(ranks) for ranks in self._ranks["prefill"]])
        if not (fronts := [each for each in prefills if each]):
            return
        front = min(fronts, key=lambda each: (each.gpus, -each.ranks))
        decodes = yield from side_by_side([self._decode(front, ranks) for ranks in self._ranks["decode"]])
        waiting = {
            back._replace(prefill=front.prefill, ranks=front.ranks): 0
            for front in fronts
            for back in decodes
            if back
        }
        while waiting and (gpus := min(each.gpus for each in waiting)) <= self._most:
            cheapest = [each for each in waiting if each.gpus == gpus]
            for deployment, misses in zip(cheapest, (yield cheapest), strict=True):
                if misses.any <= self._allowed:
                    return
                grown = waiting.pop(deployment) + 1
                if misses.ttft >= misses.tpot or (misses.ttft and grown <= _BOTH_WAYS):
                    waiting.setdefault(deployment._replace(prefill=deployment.prefill + 1), grown)
                if misses.tpot > misses.ttft or (misses.tpot and grown <= _BOTH_WAYS):
                    waiting.setdefault(deployment._replace(decode=deployment.decode + 1), grown)

    def _prefill(self, ranks: int) -> Search[Deployment | None]:
        idle = Deployment(decode=1, ranks=ranks, decode_ranks=min(self._ranks["decode"]), prompts_only=True)
        return self._fewest(lambda count: idle._replace(prefill=count), "ttft")

    def _decode(self, front: Deployment, ranks: int) -> Search[Deployment | None]:
        whole = front._replace(decode_ranks=ranks, prompts_only=False)
        return self._fewest(lambda count: whole._replace(decode=count), "tpot")

    def _fewest(self, deploy: Callable[[int], Deployment], target: str) -> Search[Deployment | None]:
        """Grows the count until it holds, and then halves the gap to the last that failed."""
        failed, held, count = 0, None, 1
        while held != failed + 1:
            while held is None and count > failed and deploy(count).gpus > self._most:
                count -= 1
            if count == failed:
                return None
            (misses,) = yield [deploy(count)]
            if misses.any <= self._allowed and not deploy(count).prompts_only:
                self._most = min(self._most, 2 * deploy(count).gpus)
            failed, held = (failed, count) if getattr(misses, target) <= self._allowed else (count, held)
            count = (failed + held) // 2 if held else ceil(count * max(1.5, misses.overload))
        return deploy(failed + 1)
