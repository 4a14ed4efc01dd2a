"""Decides which scenario comes next."""

from collections import deque
from collections.abc import Callable
from random import Random

from cluster.protocol.config import Config
from cluster.search.corpus import Corpus
from cluster.search.fault_odds import FaultOdds
from cluster.search.line_corpus import LineCorpus
from cluster.search.scenarios import scenario
from cluster.search.scenarios.boundary import boundary_scenarios
from cluster.search.scenarios.mutate import mutate
from cluster.search.shipped_corpus import corpus_for
from cluster.search.trial import Trial
from cluster.subjects.registry import subject_for

# In turn, so that the shortest hunt has some of each. The next in line stands in for one with nothing to
# offer. The corpus gets its full share once it has learnt something.
_EARLY = ("swarm", "boundary", "swarm", "swarm", "swarm", "swarm", "boundary", "swarm", "swarm", "guided")
_LATER = ("swarm", "boundary", "guided", "swarm", "guided")
_EARLY_SCENARIOS = 100
_MOST_AHEAD = 1024
_TOLERATED_WASTE = 0.05
_CHOICES = 6
_BEFORE_PROBES = 100  # scenarios; a whole engine's take seconds to put in, which a short hunt is spared


def ahead(number: int) -> int:
    """How many of the scenarios before this one it is planned without. So many can run at once."""
    return min(_MOST_AHEAD, max(8, number // 8))


class Planner:
    """A scenario depends on the seed and on the results of a fixed set of earlier ones, never on which
    happen to have ended. So any number of processes runs the same hunt."""

    def __init__(self, base: Config, put_probes_in: Callable[[], object] = lambda: None) -> None:
        self.planned = 0
        self.corpus = Corpus()
        self.lines = LineCorpus()
        self.base = base
        # kvrig's own engine runs a hundred scenarios in the time of one of these, and can afford to miss.
        self._odds = (
            FaultOdds() if subject_for(base).runs_on_standins and "faults" in base.search.vary else None
        )
        self.probed_from: int | None = None  # the first scenario that reports its lines
        self._put_probes_in = put_probes_in
        self._shipped = corpus_for(base)
        self._boundary = boundary_scenarios(base)
        self._running: deque[tuple[str, Config]] = deque()
        self._ended: deque[tuple[Config, Trial]] = deque()

    @property
    def ready(self) -> bool:
        return len(self._running) <= ahead(self.planned)

    def plan(self) -> Config:
        while len(self._running) + len(self._ended) > ahead(self.planned):
            self._learn(self.planned - len(self._running) - len(self._ended), *self._ended.popleft())
        phase, config = self._choose(Random(f"{self.base.seed}/{self.planned}/plan"))
        self._running.append((phase, config))
        self.planned += 1
        return config

    def ended(self, trial: Trial) -> Config:
        """Takes the results in order. Returns the scenario that this one is of."""
        phase, config = self._running.popleft()
        trial.coverage[f"phase.{phase}"] += 1
        self._ended.append((config, trial))
        return config

    def _learn(self, number: int, config: Config, trial: Trial) -> None:
        self.corpus.learn(config, trial)
        if self._odds:
            self._odds.learn(config, trial)
        if self.probed_from is not None and number >= self.probed_from:
            self.lines.learn(config, trial)

    def _choose(self, rng: Random) -> tuple[str, Config]:
        if seed := next(self._shipped, None):
            return "corpus", seed.config
        if self.probed_from is None and self.planned >= _BEFORE_PROBES:
            self.probed_from = self.planned
            self._put_probes_in()
        return self._drawn(rng)

    def _drawn(self, rng: Random) -> tuple[str, Config]:
        phases = _EARLY if self.planned < _EARLY_SCENARIOS else _LATER
        phase = phases[self.planned % len(phases)]
        if phase == "boundary" and (config := next(self._boundary, None)):
            return phase, config
        # Steer round what keeps ending in the same findings, but not always: others may lie there too.
        steer = self.corpus.waste > _TOLERATED_WASTE and rng.random() < 0.75
        drawn = [self._draw(phase, rng, attempt) for attempt in range(_CHOICES if steer else 1)]
        phase, config = min(drawn, key=lambda each: self.corpus.risk(each[1])) if steer else drawn[0]
        return phase, self._odds.with_one_more(config, rng) if self._odds else config

    def _draw(self, phase: str, rng: Random, attempt: int) -> tuple[str, Config]:
        if phase != "swarm" and self.lines.seen and rng.random() < 0.5 and (rare := self.lines.pick(rng)):
            return "lines", mutate(*rare, rng)
        if phase != "swarm" and (parent := self.corpus.pick(rng)):
            child = mutate(parent.config, parent.moment, rng)
            if child != parent.config:
                return "guided", child
        config = scenario(self.base, self.planned, attempt)
        return "swarm", self._odds.sharpened(config, rng) if self._odds else config
