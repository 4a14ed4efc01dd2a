"""Plans the scenarios of a hunt with a base, toward the lines that changed."""

from collections import defaultdict, deque
from collections.abc import Iterable
from random import Random

from msgspec.structs import replace

from cluster.protocol.config import Config, Dimension
from cluster.search.gate.change import Change, Target
from cluster.search.plan import Planner
from cluster.search.probes import Place
from cluster.search.scenarios import scenario
from cluster.search.scenarios.mutate import mutate
from cluster.search.shipped_corpus import Seed, corpus_for, line_map, repros_for

_WITH_SEEDS = ("seed", "seed", "seed", "aimed")
_AFTER_SEEDS = ("aimed", "aimed", "other", "aimed", "aimed", "usual")
_MOST_LOOKED_UP = 2000  # changed statements; more than that reach every seed anyway
_AROUND = 40  # statements on each side
_TRAFFIC: tuple[Dimension, ...] = ("workload", "faults", "timing", "pool", "proxy")
_REDRAWN: tuple[tuple[Dimension, ...], ...] = (
    _TRAFFIC,
    (*_TRAFFIC, "policies"),
    (*_TRAFFIC, "policies", "groups"),
)


class AimedPlanner(Planner):
    def __init__(self, base: Config, change: Change) -> None:
        super().__init__(base)
        self.repro_names: dict[int, str] = {}  # by the number of the scenario that is that shipped repro
        self.probed_from = 0
        self._targets = change.targets
        self._near, self._far = _ranked(base, change)

    def _choose(self, rng: Random) -> tuple[str, Config]:
        phases = _WITH_SEEDS if self._near else _AFTER_SEEDS
        phase = phases[self.planned % len(phases)]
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
        places = [self._nearest(target, rng) for target in rng.choices(self._targets, k=rng.choice([1, 3]))]
        found = [each for each in places if each]
        if not found:
            return None
        parent, moment = self.lines.at(min(found, key=lambda each: each[0])[1], rng)
        if rng.random() < 0.6 and (child := mutate(parent, moment, rng)) != parent:
            return child
        # The same connectors, with other traffic.
        search = self.base.search
        vary = tuple(each for each in rng.choice(_REDRAWN) if each in search.vary)
        kept = replace(parent, search=replace(search, vary=vary), seed=self.base.seed)
        if "workload" in vary or "faults" in vary:
            kept = replace(kept, faults=self.base.faults, proxy=self.base.proxy, cost=self.base.cost)
        if "workload" in vary:
            kept = replace(kept, workload=self.base.workload)
        return replace(scenario(kept, self.planned), search=search)

    def _nearest(self, target: Target, rng: Random) -> tuple[int, Place] | None:
        """With how many scenarios have run the target."""
        seen, file = self.lines.seen, target.file

        def reached(lines: Iterable[int]) -> list[Place]:
            return [(file, line) for line in lines if (file, line) in seen]

        if own := reached(target.lines):
            choices = [rng.choice(own)]
            if rng.random() < 0.5:  # a rare way through its function is a rare state for it to meet
                around = target.earlier[-_AROUND:] + target.later[:_AROUND]
                choices += reached(each.lines[0] for each in rng.sample(around, len(around) // 2))
            place = min(choices, key=seen.__getitem__)
            return seen[place], place
        before = reached(line for each in reversed(target.earlier) for line in each.lines)[:3]
        in_file = before or [place for place in seen if place[0] == file]
        return (0, min(rng.choices(in_file, k=4), key=seen.__getitem__)) if in_file else None


def _ranked(base: Config, change: Change) -> tuple[deque[Seed], deque[Seed]]:
    """The seeds that get near the change on the base, those for its rarest lines first; and the others."""
    seeds = [*corpus_for(base), *repros_for(base)]
    shipped = line_map(base.subject)
    weights: defaultdict[str, float] = defaultdict(float)
    for target in change.targets[:_MOST_LOOKED_UP] if seeds else ():
        names, statements = set[str](), target.on_base
        while statements and not names:  # no seed may get as far as the place itself
            names, statements = shipped.reaching(target.file, target.function, statements), statements[:-1]
        names = names or shipped.reaching_file(target.file) or set(shipped.scenarios)
        for name in names:
            weights[name] += 1 / len(names)
    near = [seed for seed in seeds if seed.name in weights or seed.name not in shipped.scenarios]
    near.sort(key=lambda seed: -weights[seed.name])
    return deque(near), deque(seed for seed in seeds if seed.name.isdigit() and seed not in near)
