"""Decides which scenario comes next."""

from collections import deque
from random import Random

from cluster.protocol.config import Config
from cluster.search.corpus import Corpus
from cluster.search.fault_odds import FaultOdds
from cluster.search.scenarios import scenario
from cluster.search.scenarios.boundary import boundary_scenarios
from cluster.search.scenarios.mutate import mutate
from cluster.search.trial import Trial
from cluster.subjects.registry import contract_for

# In turn, so that the shortest hunt has some of each. The next in line stands in for one with nothing to
# offer. The corpus gets its full share once it has learnt something.
_EARLY = ("swarm", "boundary", "swarm", "swarm", "swarm", "swarm", "boundary", "swarm", "swarm", "guided")
_LATER = ("swarm", "boundary", "guided", "swarm", "guided")
_EARLY_SCENARIOS = 100
_MOST_AHEAD = 1024
_TOLERATED_WASTE = 0.05
_CHOICES = 6


def ahead(number: int) -> int:
    """How many of the scenarios before this one it is planned without. So many can run at once."""
    return min(_MOST_AHEAD, max(8, number // 8))


class Planner:
    """A scenario depends on the seed and on the results of a fixed set of earlier ones, never on which
    happen to have ended. So any number of processes runs the same hunt."""

    def __init__(self, base: Config) -> None:
        self.planned = 0
        self.corpus = Corpus()
        self.base = base
        # kvrig's own engine runs a hundred scenarios in the time of one of these, and can afford to miss.
        self._odds = (
            FaultOdds() if contract_for(base).runs_on_standins and "faults" in base.search.vary else None
        )
        self._boundary = boundary_scenarios(base)
        self._running: deque[tuple[str, Config]] = deque()
        self._ended: deque[tuple[Config, Trial]] = deque()

    @property
    def ready(self) -> bool:
        return len(self._running) <= ahead(self.planned)

    def plan(self) -> Config:
        while len(self._running) + len(self._ended) > ahead(self.planned):
            config, trial = self._ended.popleft()
            self.corpus.learn(config, trial)
            if self._odds:
                self._odds.learn(config, trial)
        phases = _EARLY if self.planned < _EARLY_SCENARIOS else _LATER
        phase, rng = phases[self.planned % len(phases)], Random(f"{self.base.seed}/{self.planned}/plan")
        config = next(self._boundary, None) if phase == "boundary" else None
        if config is None:
            # Steer round what keeps ending in the same findings, but not always: others may lie there too.
            steer = self.corpus.waste > _TOLERATED_WASTE and rng.random() < 0.75
            drawn = [self._draw(phase, rng, attempt) for attempt in range(_CHOICES if steer else 1)]
            phase, config = min(drawn, key=lambda each: self.corpus.risk(each[1])) if steer else drawn[0]
        self._running.append((phase, config))
        self.planned += 1
        return config

    def ended(self, trial: Trial) -> Config:
        """Takes the results in order. Returns the scenario that this one is of."""
        phase, config = self._running.popleft()
        trial.coverage[f"phase.{phase}"] += 1
        self._ended.append((config, trial))
        return config

    def _draw(self, phase: str, rng: Random, attempt: int) -> tuple[str, Config]:
        if phase != "swarm" and (parent := self.corpus.pick(rng)):
            child = mutate(parent.config, parent.moment, rng)
            if child != parent.config:
                return "guided", child
        config = scenario(self.base, self.planned, attempt)
        return "swarm", self._odds.sharpened(config, rng) if self._odds else config
