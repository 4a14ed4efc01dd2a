"""The scenarios that kvrig ships for an engine, and the map of the statements that each of them runs."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, get_args

import msgspec
from msgspec.structs import replace

from cluster.config.file import config_from
from cluster.config.profiles import configs_folder
from cluster.driver.experiment import prepare
from cluster.findings.shipped import shipped_findings
from cluster.model.describe import describe
from cluster.protocol.config import BUILTIN_MODELS, Config, Dimension
from cluster.protocol.errors import InputError
from cluster.search.statements import Statement
from cluster.search.trial import with_inline_requests
from cluster.subjects.registry import SUBJECTS, FullConfig, subject_for


class Seed(NamedTuple):
    name: str  # a shipped repro's, or the line of the corpus
    config: Config


class LineMap(msgspec.Struct):
    """A statement is left out if the same scenarios run the one before it."""

    release: str = ""
    scenarios: list[str] = []  # the names of the seeds
    turns: list[int] = []  # that each takes
    sets: list[str] = []  # of those, as bits in hexadecimal
    files: dict[str, dict[str, str]] = {}  # by file and function: `key:set` of each statement

    def reaching(self, file: str, function: str, statements: Sequence[Statement]) -> set[str]:
        """The seeds that run the last of these, which begin the function."""
        entries = [each.split(":") for each in self.files.get(file, {}).get(function, "").split()]
        found = None
        for statement in statements:
            keys = [key for key, _ in entries]
            if statement.key in keys[:3]:  # or it only looks like a later one
                place = keys.index(statement.key)
                found, entries = entries[place][1], entries[place + 1 :]
        return set() if found is None else self._names(int(self.sets[int(found)], 16))

    def reaching_file(self, file: str) -> set[str]:
        bits = 0
        for entries in self.files.get(file, {}).values():
            bits |= int(self.sets[int(entries.split()[0].partition(":")[2])], 16)
        return self._names(bits)

    def _names(self, bits: int) -> set[str]:
        return {name for place, name in enumerate(self.scenarios) if bits >> place & 1}


def corpus_file(subject: str) -> Path:
    return configs_folder() / "corpus" / f"{subject}.jsonl"


def map_file(subject: str) -> Path:
    return configs_folder() / "corpus" / f"{subject}-lines.json"


def line_map(subject: str) -> LineMap:
    path = map_file(subject)
    return msgspec.json.decode(path.read_bytes(), type=LineMap) if path.exists() else LineMap()


def corpus_for(base: Config) -> Iterator[Seed]:
    """Nothing, unless the hunt may vary all that they vary."""
    path = corpus_file(base.subject)
    lines = path.read_text("utf-8").splitlines() if path.exists() and _is_general(base) else []
    for number, line in enumerate(lines, 1):
        yield from _fitted(Seed(str(number), config_from(json.loads(line))), base)


def repros_for(base: Config) -> Iterator[Seed]:
    """The same for the shipped repros."""
    for name, repro, _ in shipped_findings(base.subject) if _is_general(base) else ():
        yield from _fitted(Seed(name, repro), base)


def _is_general(base: Config) -> bool:
    """A setting of the user's stays in every scenario, so then no shipped one will do."""
    usual = FullConfig(runtime="sim", subject=base.subject)
    same: dict[str, Any] = {key: getattr(base, key) for key in ("seed", "model", "search", "on_violation")}
    return (
        set(get_args(Dimension)) - {"proxy", "options"} <= set(base.search.vary)
        and base.model in BUILTIN_MODELS
        and _as_allowed(replace(usual, **same), base) == base
    )


def _as_allowed(config: Config, base: Config) -> Config:
    if not SUBJECTS[base.subject].options:
        return config
    allowed = getattr(base, base.subject).allow_untested
    return replace(config, **{base.subject: replace(getattr(config, base.subject), allow_untested=allowed)})


def _fitted(seed: Seed, base: Config) -> Iterator[Seed]:
    """Nothing if it has a fault that the hunt leaves out, or needs another release."""
    config = replace(_as_allowed(seed.config, base), search=base.search, on_violation=base.on_violation)
    if base.search.faults is not None and any(each.kind not in base.search.faults for each in config.faults):
        return
    if "proxy" not in base.search.vary:
        config = replace(config, proxy=base.proxy)
    try:
        if not config.workload.requests:
            as_written = replace(config, search=replace(config.search, vary=()))
            config = replace(with_inline_requests(prepare(as_written)), search=base.search)
        subject_for(config).check(config, describe(config).layout)
    except InputError:
        return
    yield Seed(seed.name, replace(config, fails=None))
