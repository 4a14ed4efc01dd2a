"""Plans the scenarios of a hunt with a base, toward the lines that changed."""

from collections import Counter, defaultdict, deque
from collections.abc import Iterable
from itertools import zip_longest
from random import Random

from cluster.protocol.config import Config
from cluster.search.gate.change import Change, Target
from cluster.search.gate.offspring import WAYS, Parent
from cluster.search.line_corpus import MANY_TURNS, TURNS_TO_START
from cluster.search.plan import Planner
from cluster.search.probes import Place
from cluster.search.shipped_corpus import Seed, corpus_for, line_map, repros_for
from cluster.search.trial import Trial

_WITH_SEEDS = ("seed", "seed", "seed", "aimed")
_AFTER_SEEDS = ("aimed", "aimed", "aimed", "other", "aimed", "aimed", "aimed", "usual")
_MOST_LOOKED_UP = 2000  # changed statements
_AROUND = 40  # statements on each side
_FEW_SEEDS = 3


class AimedPlanner(Planner):
    def __init__(self, base: Config, change: Change) -> None:
        super().__init__(base)
        self.repro_names: dict[int, str] = {}  # by the number of the scenario that is that shipped repro
        self.probed_from = 0
        self._change = change
        self._near, self._far = _ranked(base, change)
        self._ways: dict[int, str] = {}  # in which each aimed scenario was made
        self._tries: Counter[str] = Counter()  # by such a way, or by a kind of fault that fired
        self._hits: Counter[str] = Counter()  # those of them that ran a changed line

    def _learn(self, number: int, config: Config, trial: Trial) -> None:
        super()._learn(number, config, trial)
        traits = {self._ways.pop(number, ""), *(config.faults[index].kind for index, _ in trial.fired)}
        self._tries.update(traits)
        if self._change.reached_by(trial.lines):
            self._hits.update(traits)

    def _odds_of(self, trait: str) -> float:
        return (self._hits[trait] + 1) / (self._tries[trait] + 2)

    def _choose(self, rng: Random) -> tuple[str, Config]:
        phases = _WITH_SEEDS if self._near else _AFTER_SEEDS
        phase = "seed" if self._near and self._change.is_large else phases[self.planned % len(phases)]
        if phase == "aimed" and (config := self._aimed(rng)):
            return phase, config
        if phase != "usual" and (seeds := self._near or self._far):
            name, config = seeds.popleft()
            if not name.isdigit():
                self.repro_names[self.planned] = name
            return "corpus", config
        return self._drawn(rng)

    def _aimed(self, rng: Random) -> Config | None:
        """At a changed line that has run seldom or never, from the scenarios that came nearest to it."""
        targets = rng.choices(self._change.targets, k=rng.choice([1, 3]))
        found = [each for target in targets if (each := self._nearest(target, rng))]
        if not found:
            return None
        config, moment = self.lines.at(min(found, key=lambda each: each[0])[1], rng)
        likeliest = max(
            config.faults, key=lambda f: self._odds_of(f.kind) * rng.uniform(0.5, 1), default=None
        )
        parent = Parent(config, moment, likeliest, self.base, self.planned)
        for name in rng.choices(
            list(WAYS), [way.share * self._odds_of(name) for name, way in WAYS.items()], k=4
        ):
            if (child := WAYS[name].make(parent, rng)) != config:
                self._ways[self.planned] = name
                return child
        return None

    def _nearest(self, target: Target, rng: Random) -> tuple[int, Place] | None:
        """With how many scenarios have run the target."""
        seen, file = self.lines.seen, target.file

        def reached(lines: Iterable[int]) -> list[Place]:
            return [(file, line) for line in lines if (file, line) in seen]

        if own := reached(target.lines):
            choices = [rng.choice(own)]
            if rng.random() < 0.3:  # a rare way through its function is a rare state for it to meet
                around = target.earlier[-_AROUND:] + target.later[:_AROUND]
                choices += reached(each.lines[0] for each in rng.sample(around, len(around) // 2))
            place = min(choices, key=seen.__getitem__)
            return seen[place], place
        before = reached(line for each in reversed(target.earlier) for line in each.lines)[:3]
        in_file = before or [place for place in seen if place[0] == file]
        return (0, min(rng.choices(in_file, k=4), key=seen.__getitem__)) if in_file else None


def _ranked(base: Config, change: Change) -> tuple[deque[Seed], deque[Seed]]:
    """The seeds that get near the change on the base, the quick ones for its rarest lines first; and the
    others."""
    seeds = [*corpus_for(base), *repros_for(base)]
    shipped = line_map(base.subject)
    turns = defaultdict(int, zip(shipped.scenarios, shipped.turns, strict=False))
    weights: defaultdict[str, float] = defaultdict(float)
    for target in change.targets[:: 1 + len(change.targets) // _MOST_LOOKED_UP] if seeds else ():
        names, statements = set[str](), target.on_base
        while statements and not names:  # no seed may get as far as the place itself
            names, statements = shipped.reaching(target.file, target.function, statements), statements[:-1]
        names = names or shipped.reaching_file(target.file) or set(shipped.scenarios)
        for name in names:
            weights[name] += 1 / len(names)
    near = [seed for seed in seeds if seed.name in weights or seed.name not in shipped.scenarios]
    near.sort(key=lambda seed: -weights[seed.name] / (TURNS_TO_START + turns[seed.name]))
    # A repro is of a bug that a change may bring back, but only a run that passes shows fewer hits.
    corpus = [seed for seed in near if seed.name.isdigit()]
    repros = [seed for seed in near if not seed.name.isdigit()]
    in_turn = [seed for pair in zip_longest(corpus, repros) for seed in pair if seed]
    near = repros + corpus if change.is_large else sorted(in_turn, key=lambda seed: not weights[seed.name])
    slow = [seed for seed in near[_FEW_SEEDS:] if turns[seed.name] > MANY_TURNS]
    far = [seed for seed in seeds if seed.name.isdigit() and seed not in near]
    return deque(seed for seed in near if seed not in slow), deque(far + slow)
