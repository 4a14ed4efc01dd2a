"""Learns which faults have something to strike, so that a slow engine's scenarios waste fewer of them."""

from collections import Counter
from random import Random

from msgspec.structs import replace

from cluster.protocol.config import Config
from cluster.protocol.faults import Fault
from cluster.search.edits import requests_of
from cluster.search.scenarios.faults import draw_fault
from cluster.search.trial import Trial

_CANDIDATES = 6
_TWICE_SHARE = 0.3  # doing a thing again, before the first has been dealt with, has code of its own


class FaultOdds:
    def __init__(self) -> None:
        self._tried: Counter[object] = Counter()
        self._fired: Counter[object] = Counter()

    def learn(self, config: Config, trial: Trial) -> None:
        fired = {index for index, _ in trial.fired}
        for index, fault in enumerate(config.faults):
            self._tried.update(_traits(fault))
            if index in fired:
                self._fired.update([*_traits(fault), _place(fault)])

    def sharpened(self, config: Config, rng: Random) -> Config:
        """A fault that is unlikely to fire gives way to one that is likely to, and has seldom done so."""
        faults: list[Fault] = []
        for fault in config.faults:
            if rng.random() < self._chance(fault):
                faults.append(fault)
            else:
                faults += [self._fresh(config, rng)] * (2 if rng.random() < _TWICE_SHARE else 1)
        return replace(config, faults=tuple(faults))

    def _fresh(self, config: Config, rng: Random) -> Fault:
        kinds, count = rng.choices(config.search.kinds, k=_CANDIDATES), len(requests_of(config))
        drawn = [draw_fault(config, rng, kind, rng.randrange(count)) for kind in kinds]
        weights = [self._chance(each) ** 2 / (1 + self._fired[_place(each)]) for each in drawn]
        return replace(rng.choices(drawn, weights)[0], after_others=False)

    def _chance(self, fault: Fault) -> float:
        return min((self._fired[trait] + 1) / (self._tried[trait] + 1) for trait in _traits(fault))


def _traits(fault: Fault) -> list[object]:
    """Either can keep it from firing: nothing that it could strike, or a point that no request reaches."""
    return [(fault.kind, fault.aim), fault.point]


def _place(fault: Fault) -> object:
    return fault.kind, fault.aim, fault.point, fault.worker
