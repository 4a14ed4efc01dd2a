"""Rebuilds an engine's shipped corpus, the map of its lines, and the list of what it does not reach.

python -m cluster.search.rebuild_corpus vllm SCENARIOS [SEED]

The present corpus runs first, then SCENARIOS more, and the cheapest that together reach as much are kept.
"""

import json
import sys
from collections import defaultdict
from collections.abc import Iterator
from itertools import groupby
from random import Random
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from cluster.config.file import config_data, load_config
from cluster.driver.experiment import prepare
from cluster.protocol.config import Config, Search
from cluster.runtime.processes import usable_cores
from cluster.search.isolated import try_isolated
from cluster.search.plan import Planner
from cluster.search.probes import Place, imported_files, probes_in
from cluster.search.runner import trials
from cluster.search.scenarios.mutate import mutate
from cluster.search.shipped_corpus import LineMap, corpus_file, corpus_for, map_file, repros_for
from cluster.search.sources import engine_files
from cluster.search.statements import Statement, statements_in
from cluster.search.trial import Trial, with_inline_requests
from cluster.search.warm_up import warm_up
from cluster.subjects.registry import subject_for

_LEAST_BRANCHES = 3  # for which a scenario with no new line is kept

Statements = dict[str, dict[str, list[Statement]]]
"""By file and function."""


class Candidate(NamedTuple):
    text: str
    places: frozenset[Place]
    fails: bool
    cost: int  # to run it and to ship it


class _ForCoverage(Planner):
    """It avoids nothing, since some lines are only reached by scenarios that fail."""

    def _drawn(self, rng: Random) -> tuple[str, Config]:
        if rng.random() < 0.35 and (rare := self.lines.pick(rng)):
            return "lines", mutate(*rare, rng)
        return self._draw("swarm", rng, 0)


def rebuild(subject: str, scenarios: int, seed: int = 0) -> None:
    base = with_inline_requests(prepare(load_config(subject, [f"seed={seed}"])))
    warm_up(base)
    files, imported = engine_files(base), imported_files()
    with probes_in({name: path for name, path in files.items() if str(path) in imported}, files):
        planner = _ForCoverage(base)
        planner.probed_from = 0
        tried = trials(planner, len(list(corpus_for(base))) + scenarios, usable_cores(), None)
        kept = _cover([_candidate(config, trial) for config, trial in tried if trial.refusal is None])
        reach = {str(number): each.places for number, each in enumerate(kept, 1)}
        repros = {name: frozenset(try_isolated(config).lines) for name, config in repros_for(base)}
    statements = {name: statements_in(path.read_bytes(), name) for name, path in files.items()}
    shipped = _map(statements, reach | repros, subject_for(base).version(base))
    corpus_file(subject).parent.mkdir(exist_ok=True)
    corpus_file(subject).write_text("".join(f"{each.text}\n" for each in kept), "utf-8")
    map_file(subject).write_bytes(msgspec.json.encode(shipped).replace(b"},", b"},\n") + b"\n")
    rows = _unreached(statements, frozenset[Place]().union(*reach.values()))
    corpus_file(subject).with_name(f"{subject}-unreached.tsv").write_text("".join(rows), "utf-8")
    print(f"kept {len(kept)} scenarios, of which {sum(each.fails for each in kept)} fail")


def _candidate(config: Config, trial: Trial) -> Candidate:
    data = config_data(replace(config, search=Search()), defaults=False)
    text = json.dumps(data, separators=(",", ":"))
    engines = sum(map(config.ranks.of, config.workers.roles().values()))
    cost = 40 * engines + trial.steps + len(text) // 10
    return Candidate(text, frozenset(map(_shared, trial.lines)), bool(trial.finding), cost)


_PLACES: dict[Place, Place] = {}


def _shared(place: Place) -> Place:
    """Thousands of scenarios each have thousands."""
    return _PLACES.setdefault(place, place)


def _cover(candidates: list[Candidate]) -> list[Candidate]:
    """Greedy. One that fails is taken only for the lines that no other reaches, and so comes last."""
    kept: list[Candidate] = []
    reached: set[Place] = set()
    for fails in False, True:
        left = [(each, set(each.places - reached)) for each in candidates if each.fails == fails]
        while left := [(each, new) for each, new in left if _is_worth_it(new, fails)]:
            best, gained = max(left, key=lambda pair: len(pair[1]) / pair[0].cost)
            kept.append(best)
            reached |= gained
            left = [(each, new - gained) for each, new in left]
    for each in kept[:]:  # a cheap one that came early may add nothing to the later ones
        others = [other.places for other in kept if other is not each and other.fails <= each.fails]
        if not _is_worth_it(set(each.places.difference(*others)), each.fails):
            kept.remove(each)
    return kept


def _is_worth_it(new: set[Place], fails: bool) -> bool:
    return any(isinstance(line, int) for _, line in new) or (not fails and len(new) >= _LEAST_BRANCHES)


def _map(statements: Statements, reach: dict[str, frozenset[Place]], release: str) -> LineMap:
    bits: defaultdict[Place, int] = defaultdict(int)
    for number, places in enumerate(reach.values()):
        for place in places:
            bits[place] |= 1 << number
    sets: dict[int, int] = {}
    files: defaultdict[str, dict[str, str]] = defaultdict(dict)
    for file, functions in statements.items():
        for function, own in functions.items():
            runs = [(each, max((bits[file, n] for n in each.lines), key=int.bit_count)) for each in own]
            if runs and runs[0][1] and own[0].has_probe:
                firsts = [next(alike) for _, alike in groupby(runs, key=lambda pair: pair[1])]
                entries = [f"{each.key}:{sets.setdefault(who, len(sets))}" for each, who in firsts]
                files[file][function] = " ".join(entries)
    return LineMap(release, list(reach), [f"{each:x}" for each in sets], files)


def _unreached(statements: Statements, places: frozenset[Place]) -> Iterator[str]:
    """What runs on import is not counted."""
    yield "file\tstatements\trun\tfunctions never entered\tlines not run in the others\n"
    for file, functions in statements.items():
        total, ran, never, missed = 0, 0, [], []
        for function, own in functions.items():
            counted = [each for each in own if each.has_probe and not each.is_def]
            not_run = [each.lines[0] for each in counted if places.isdisjoint((file, n) for n in each.lines)]
            total, ran = total + len(counted), ran + len(counted) - len(not_run)
            if counted and len(not_run) == len(counted):
                never.append(function)
            else:
                missed += not_run
        if total:
            details = [" ".join(never), " ".join(map(str, sorted(missed)))] if ran else ["all", ""]
            yield "\t".join([file, str(total), str(ran), *details]) + "\n"


if __name__ == "__main__":
    rebuild(sys.argv[1], *map(int, sys.argv[2:]))
