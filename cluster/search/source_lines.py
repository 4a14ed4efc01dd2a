"""Points into the source of the code under test: a request's way through it, and what only failures run."""

import ast
import linecache
import re
from collections.abc import Iterable, Sequence
from functools import cache, partial
from itertools import pairwise
from pathlib import Path

from cluster.protocol.config import Config
from cluster.protocol.results import Violation
from cluster.search.sources import files_for_feedback, home_of, own_modules
from cluster.search.trial import run_scenario
from cluster.search.wording import moment, story_speed
from cluster.subjects.export.calls import Call, calls_in
from cluster.subjects.export.tracing import lines_run
from cluster.subjects.registry import subject_for

Lines = set[tuple[str, int]]
"""Each by its file's path and its number."""

_TRACED = 5  # runs of each outcome, since tracing is slow
_MOST_FUNCTIONS = 12
_MOST_CALLS = 60
_LAST_CALLS = 6  # of each worker, which show where a request got to
_SHORT = 3  # statements: a function that runs fewer mostly passes a call on
_MOVES_KV = re.compile("kv_transfer|kv_offload|disaggregation|hicache|hiradix|cache_controller")
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


class SourceLines:
    def __init__(self, failing: Sequence[Config], passing: Sequence[Config]) -> None:
        """The first of the failing scenarios is the one that is told."""
        self._config = failing[0]
        self._package = subject_for(self._config).package
        tops = dict.fromkeys([self._package, *[name.partition(".")[0] for name in own_modules(self._config)]])
        self._homes = [home for home in map(home_of, tops) if home]
        self._only_failing: Lines = set()
        if passing:
            self._only_failing = set.intersection(*map(self._lines_run, failing[:_TRACED]))
            self._only_failing -= set.union(*map(self._lines_run, passing[:_TRACED]))

    def of_failures(self) -> list[str]:
        """Those that every failing run reaches, and no passing one."""
        functions: dict[tuple[str, str], list[int]] = {}
        for file, number in sorted(self._only_failing):
            is_unwinding = _text(file, number).startswith("except")  # as a failed run is ended
            if (function := _functions_of(file).get(number)) and not is_unwinding:
                functions.setdefault((file, function), []).append(number)
        ranked = sorted(functions.items(), key=lambda each: (not self._moves_kv(each[0][0]), -len(each[1])))
        return [
            f"`{self._name(file)}:{_ranges(file, numbers)}` in `{function}`: `{_text(file, numbers[0])}`"
            for (file, function), numbers in ranked[:_MOST_FUNCTIONS]
        ]

    def of_requests(self, violation: Violation, places: Sequence[tuple[int, str]]) -> list[str]:
        """The calls for the requests that the violation is about, and for those that had its blocks at
        those `places`. One that comes again is told once."""
        files = {str(path) for path in files_for_feedback(self._config).values()}
        named = map(int, re.findall(r"\brequest (\d+)", violation.message))
        concerned = {violation.request, violation.kv_of, *named} - {None}
        calls = calls_in(partial(run_scenario, self._config), files)
        on_blocks = {
            id(call)
            for call in calls
            if any(at_ns == call.at_ns and f"`{call.code.co_name}`" in text for at_ns, text in places)
        }
        concerned |= {
            min(call.requests) for call in calls if id(call) in on_blocks and len(call.requests) == 1
        }
        alike: dict[object, list[Call]] = {}
        for call in calls:
            if requests := frozenset(call.requests & concerned if concerned else call.requests):
                call.requests = set(requests)
                alike.setdefault(
                    (call.worker, call.code, requests, frozenset(call.lines), call.end), []
                ).append(call)
        groups = list(alike.values())
        last = {
            id(group)
            for worker in {group[0].worker for group in groups}
            for group in [each for each in groups if each[0].worker == worker and _is_long(each[0])][
                -_LAST_CALLS:
            ]
        }

        def weight(group: list[Call]) -> tuple[int, int]:
            call = group[0]
            file, is_long = call.code.co_filename, _is_long(call)
            is_rare = any((file, line) in self._only_failing for line in call.lines)
            has_ending = call.end.startswith(("raises", "is still"))
            own = violation.request in call.requests
            return 4 * (is_rare or has_ending or any(id(each) in on_blocks for each in group)) + 3 * (
                id(group) in last
            ) + 2 * (is_long and self._moves_kv(file)) + own, len(call.lines)

        told = set(map(id, sorted(groups, key=weight, reverse=True)[:_MOST_CALLS]))
        return [
            self._in_words(group, story_speed(self._config, violation))
            for group in groups
            if id(group) in told
        ]

    def _in_words(self, alike: list[Call], speed: float) -> str:
        call, file = alike[0], alike[0].code.co_filename
        requests = f"request{'s' * (len(call.requests) > 1)} {', '.join(map(str, sorted(call.requests)))}"
        rare = sorted(line for line in call.lines if (file, line) in self._only_failing)
        first, last = (moment(speed, each.at_ns) for each in (call, alike[-1]))
        place = f"{'/'.join(Path(self._name(file)).parts[-2:])}:{_ranges(file, call.lines)}"
        parts = [
            f"{first}, {call.worker}, {requests}: `{call.code.co_name}` runs `{place}`",
            call.end,
            f"{len(alike)} times{f' until {last}' * (last != first)}" if len(alike) > 1 else "",
            f"**only failing runs reach {_ranges(file, rare)}**" if rare else "",
        ]
        return "; ".join(filter(None, parts))

    def _moves_kv(self, file: str) -> bool:
        """A connector's, be it the engine's or a user's."""
        name = self._name(file)
        return bool(_MOVES_KV.search(name)) or not name.startswith(f"{self._package}/")

    def _name(self, file: str) -> str:
        home = next((home for home in self._homes if Path(file).is_relative_to(home)), Path(file))
        return str(Path(file).relative_to(home.parent))

    def _lines_run(self, config: Config) -> Lines:
        run = lines_run(partial(run_scenario, config), *self._homes)
        return {(file, number) for file, numbers in run.items() for number in numbers}


def _is_long(call: Call) -> bool:
    return len(call.lines & _statements_of(call.code.co_filename)) >= _SHORT


def _text(file: str, number: int) -> str:
    return linecache.getline(file, number).strip().replace("`", "")


def _ranges(file: str, numbers: Iterable[int]) -> str:
    """A range ends where a statement was skipped."""
    starts, runs = _statements_of(file), list[list[int]]()
    for before, number in pairwise([0, *sorted(numbers)]):
        if not runs or not starts.isdisjoint(range(before + 1, number)):
            runs.append([])
        runs[-1].append(number)
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


@cache
def _tree(file: str) -> ast.Module:
    return ast.parse(Path(file).read_bytes())


@cache
def _statements_of(file: str) -> set[int]:
    return {each.lineno for each in ast.walk(_tree(file)) if isinstance(each, ast.stmt)}


@cache
def _functions_of(file: str) -> dict[int, str]:
    """By line, the innermost one."""
    found = [each for each in ast.walk(_tree(file)) if isinstance(each, _FUNCTIONS)]
    return {n: each.name for each in found for n in range(each.body[0].lineno, (each.end_lineno or 0) + 1)}
