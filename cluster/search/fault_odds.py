"""Learns which faults have something to strike, and which have seldom struck, alone or together. So a slow
engine's few scenarios waste fewer of them."""

from collections import Counter
from collections.abc import Sequence
from itertools import combinations
from random import Random

from msgspec.structs import replace

from cluster.protocol.config import Config
from cluster.protocol.faults import CALL_KINDS, Fault
from cluster.search.edits import requests_of
from cluster.search.scenarios.faults import at_time, draw_fault
from cluster.search.trial import Trial

_CANDIDATES = 40
_TWICE_SHARE = 0.2  # doing a thing again, before the first has been dealt with, has code of its own
_FIRST_CALL_SHARE = 0.3  # some calls are made only once, before any point of most requests
_SAME_REQUEST_SHARE = 0.5
_MOST_FAULTS = 8


class FaultOdds:
    def __init__(self) -> None:
        self._tried: Counter[object] = Counter()
        self._fired: Counter[object] = Counter()
        self._passed: Counter[object] = Counter()  # by sort: it fired, and no finding ended the scenario

    def learn(self, config: Config, trial: Trial) -> None:
        fired = [config.faults[index] for index in sorted({index for index, _ in trial.fired})]
        for fault in config.faults:
            self._tried.update(_traits(fault))
        for fault in fired:
            self._fired.update([*_traits(fault), _sort(fault), _place(fault)])
        if not trial.finding:
            self._passed.update(map(_sort, fired))
            self._passed.update(_pair(*two) for two in combinations(fired, 2))

    def sharpened(self, config: Config, rng: Random) -> Config:
        """A fault that is unlikely to fire gives way to one that is likely to, and has seldom done so."""
        kept = [fault for fault in config.faults if rng.random() < self._chance(fault)]
        return self._with_fresh(config, kept, len(config.faults) - len(kept), rng)

    def with_one_more(self, config: Config, rng: Random) -> Config:
        """A scenario with none stays so, since any fault excuses something."""
        return self._with_fresh(config, config.faults, 0 < len(config.faults) < _MOST_FAULTS, rng)

    def _with_fresh(self, config: Config, kept: Sequence[Fault], count: int, rng: Random) -> Config:
        faults = list(kept)
        for _ in range(count):
            drawn = [_candidate(config, faults, rng) for _ in range(_CANDIDATES)]
            (fresh,) = rng.choices(drawn, [self._worth(each, faults) for each in drawn])
            faults += [fresh] * (2 if rng.random() < _TWICE_SHARE else 1)
        return replace(config, faults=tuple(faults))

    def _worth(self, fault: Fault, others: Sequence[Fault]) -> float:
        """One that keeps ending in a finding would hide what the others do."""
        sort = _sort(fault)
        passes = (self._passed[sort] + 1) / (self._fired[sort] + 1)
        pairs = sum(1 / (1 + self._passed[_pair(fault, other)]) for other in others) / max(1, len(others))
        news = 3 / (1 + self._fired[sort]) + 1 / (1 + self._fired[_place(fault)]) + pairs
        return (self._chance(fault) * passes * news) ** 2

    def _chance(self, fault: Fault) -> float:
        return min((self._fired[trait] + 1) / (self._tried[trait] + 1) for trait in _traits(fault))


def _candidate(config: Config, others: Sequence[Fault], rng: Random) -> Fault:
    struck = [each.request for each in others if each.request is not None]
    shared = struck and rng.random() < _SAME_REQUEST_SHARE
    request = rng.choice(struck if shared else range(len(requests_of(config))))
    kinds = config.search.kinds
    (kind,) = rng.choices(kinds, [3 if each.startswith("library") else 1 for each in kinds])  # many targets
    fault = replace(draw_fault(config, rng, kind, request), after_others=False)
    if kind in CALL_KINDS and rng.random() < _FIRST_CALL_SHARE:
        return replace(at_time(fault, 0), request=None)
    return fault


def _traits(fault: Fault) -> list[object]:
    """Either can keep it from firing: nothing that it could strike, or a point that no request reaches."""
    return [(fault.kind, fault.aim), (fault.kind, fault.aim, fault.worker), fault.point]


def _sort(fault: Fault) -> object:
    """One that outlasts a timeout is another fault than one that does not."""
    return fault.kind, fault.aim, fault.worker, fault.preempt, abs(fault.ms) > 50 or fault.for_ms > 50


def _place(fault: Fault) -> object:
    return fault.kind, fault.aim, fault.point, fault.worker


def _pair(*faults: Fault) -> object:
    return frozenset((fault.kind, fault.aim) for fault in faults)
