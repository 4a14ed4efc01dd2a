"""What the search has learnt of the code under test: scenarios for each line and branch that it reached."""

import heapq
from collections import Counter
from dataclasses import dataclass
from random import Random

from cluster.protocol.config import Config
from cluster.search.novelty import Moment
from cluster.search.probes import Place
from cluster.search.trial import Trial

MANY_TURNS = 4000
"""A scenario with more takes seconds, as a livelock does."""

_KEPT = 6  # scenarios for one place
_RAREST = 64
TURNS_TO_START = 200  # building the engines costs about as much


@dataclass(eq=False, slots=True)
class Visit:
    """A scenario that ran to its end, or else the only kind that reaches some place."""

    config: Config
    turns: int
    failed: bool
    picked: int = 0

    @property
    def cost(self) -> int:
        return (1 + self.picked) * (TURNS_TO_START + self.turns) * (4 if self.failed else 1)


class LineCorpus:
    def __init__(self) -> None:
        self.seen: Counter[Place] = Counter()
        self._visits: dict[Place, list[tuple[Visit, float]]] = {}  # with the time at which it got there

    def learn(self, config: Config, trial: Trial) -> None:
        visit = Visit(config, trial.turns, bool(trial.finding))
        if trial.turns > MANY_TURNS and self.seen:  # its offspring would each take as long as dozens
            return
        self.seen.update(trial.lines.keys())
        for place, at_ms in trial.lines.items():
            visits = self._visits.setdefault(place, [])
            if len(visits) < _KEPT:
                visits.append((visit, at_ms))
            elif not visit.failed:
                visits[self.seen[place] % _KEPT] = visit, at_ms

    def at(self, place: Place, rng: Random) -> tuple[Config, Moment]:
        """A scenario that reaches it, and when."""
        visit, at_ms = min(rng.choices(self._visits[place], k=3), key=lambda each: each[0].cost)
        visit.picked += 1
        return visit.config, Moment(at_ms, None)

    def pick(self, rng: Random) -> tuple[Config, Moment] | None:
        """For a rare branch that has had few offspring."""
        branches = [place for place in self.seen if isinstance(place[1], tuple)]
        rare = heapq.nsmallest(
            _RAREST, branches, key=lambda place: self.seen[place] * self._visits[place][0][0].cost
        )
        return self.at(rng.choice(rare), rng) if rare else None
