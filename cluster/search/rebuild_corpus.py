"""Rebuilds an engine's shipped corpus, the map of its lines, and the list of what it does not reach.

python -m cluster.search.rebuild_corpus vllm SCENARIOS [--seed SEED] [--failures FOLDER]

The present corpus runs first, then SCENARIOS more, and the cheapest that together reach as much are kept.
It prints the table for docs/gate.md.
"""

import argparse
import json
from collections import Counter, defaultdict
from collections.abc import Iterable
from itertools import groupby
from pathlib import Path
from random import Random
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from cluster.config.file import config_data, dump_config, load_config
from cluster.driver.experiment import prepare
from cluster.protocol.config import Config, Search
from cluster.runtime.processes import usable_cores
from cluster.search.isolated import try_isolated
from cluster.search.line_corpus import MANY_TURNS, TURNS_TO_START
from cluster.search.plan import Planner
from cluster.search.probes import Place, imported_files, probes_in
from cluster.search.reach import Scope, reach_of, table_rows, unreached_rows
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
    turns: int
    is_plain_corruption: bool  # it reads wrong KV, with no fault


class _ForCoverage(Planner):
    """It avoids nothing, since some lines are only reached by scenarios that fail."""

    def _drawn(self, rng: Random) -> tuple[str, Config]:
        if rng.random() < 0.35 and (rare := self.lines.pick(rng)):
            return "lines", mutate(*rare, rng)
        return self._draw("swarm", rng, 0)


def rebuild(subject: str, scenarios: int, seed: int = 0, failures: Path | None = None) -> None:
    base = with_inline_requests(prepare(load_config(subject, [f"seed={seed}"])))
    scope = msgspec.yaml.decode(_beside(subject, "scope.yaml").read_bytes(), type=Scope)
    warm_up(base)
    files, imported = engine_files(base), imported_files()
    candidates, found = [], Counter[str]()
    with probes_in({name: path for name, path in files.items() if str(path) in imported}, files):
        planner = _ForCoverage(base)
        planner.probed_from = 0
        tried = trials(planner, len(list(corpus_for(base))) + scenarios, usable_cores(), None)
        for number, (config, trial) in enumerate(tried):
            if trial.refusal is None and trial.turns <= MANY_TURNS:
                candidates.append(_candidate(config, trial))
            if trial.finding:
                found[trial.finding] += 1
                if failures:
                    _save(failures / trial.finding.replace("/", "-") / f"{subject}-{number}", config, trial)
        repros = {name: try_isolated(config) for name, config in repros_for(base)}
    kept = _with_a_finding_first(_cover(candidates), candidates)
    seeds = {str(number): (each.places, each.turns) for number, each in enumerate(kept, 1)}
    places = frozenset[Place]().union(*(each.places for each in kept))
    seeds |= {name: (frozenset(trial.lines), trial.turns) for name, trial in repros.items()}
    statements = {name: statements_in(path.read_bytes(), name) for name, path in files.items()}
    release = subject_for(base).version(base)
    reach = [reach_of(name, each, places, scope) for name, each in statements.items() if scope.part_of(name)]
    reach = [each for each in reach if each.statements]
    _write(corpus_file(subject), [each.text for each in kept])
    _write(
        map_file(subject),
        [msgspec.json.encode(_map(statements, seeds, release)).decode().replace("},", "},\n")],
    )
    _write(_beside(subject, "unreached.tsv"), unreached_rows(reach))
    print(*(f"{count:5} {name}" for name, count in found.most_common()), sep="\n")
    failing = sum(each.fails for each in kept)
    print(f"Of {planner.planned:,} scenarios, {len(kept)} are kept, and {failing} of those fail.")
    print(*table_rows(reach, scope, f"{subject} {release}"), sep="\n")


def _beside(subject: str, ending: str) -> Path:
    return corpus_file(subject).with_name(f"{subject}-{ending}")


def _write(path: Path, lines: Iterable[str]) -> None:
    path.write_text("".join(f"{line}\n" for line in lines), "utf-8")


def _save(stem: Path, config: Config, trial: Trial) -> None:
    stem.parent.mkdir(parents=True, exist_ok=True)
    stem.with_suffix(".yaml").write_text(dump_config(replace(config, search=Search()), False), "utf-8")
    _write(stem.with_suffix(".txt"), trial.story)


def _candidate(config: Config, trial: Trial) -> Candidate:
    data = config_data(replace(config, search=Search()), defaults=False)
    text = json.dumps(data, separators=(",", ":"))
    engines = sum(map(config.ranks.of, config.workers.roles().values()))
    cost = TURNS_TO_START // 2 * engines + trial.turns + len(text) // 5
    corrupts = bool(trial.violation and trial.violation.check == "content" and not trial.fired)
    places = frozenset(map(_shared, trial.lines))
    return Candidate(text, places, bool(trial.finding), cost, trial.turns, corrupts)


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


def _with_a_finding_first(kept: list[Candidate], candidates: list[Candidate]) -> list[Candidate]:
    """A hunt stops at its first finding. That should come soon, and be one that matters."""
    first = sorted((each for each in candidates if each.is_plain_corruption), key=lambda each: each.cost)[:1]
    return first + [each for each in kept if each not in first]


def _is_worth_it(new: set[Place], fails: bool) -> bool:
    return any(isinstance(line, int) for _, line in new) or (not fails and len(new) >= _LEAST_BRANCHES)


def _map(statements: Statements, seeds: dict[str, tuple[frozenset[Place], int]], release: str) -> LineMap:
    bits: defaultdict[Place, int] = defaultdict(int)
    for number, (places, _) in enumerate(seeds.values()):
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
    return LineMap(
        release, list(seeds), [turns for _, turns in seeds.values()], [f"{each:x}" for each in sets], files
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("subject", choices=["vllm", "sglang"])
    parser.add_argument("scenarios", type=int)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--failures", type=Path, help="a folder for each failing scenario and its story, by id"
    )
    rebuild(**vars(parser.parse_args()))
