"""How much of an engine's scheduler, KV managers and connectors the shipped corpus runs.

`configs/corpus/<engine>-scope.yaml` says which files those are, and what in them needs absent hardware.
"""

import ast
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path

import msgspec

from cluster.search.probes import Place
from cluster.search.statements import Statement

_LISTED = 150  # statements, from which a file is named in the table


class Scope(msgspec.Struct, forbid_unknown_fields=True):
    """A pattern is matched against the end of a file's name. A file is in the first part that matches."""

    parts: dict[str, list[str]]
    other_hardware: str  # a name in a condition that holds only there, as a regular expression
    needs_hardware: dict[str, str]  # why, by a pattern of `file` or `file:function`

    def part_of(self, file: str) -> str | None:
        if Path(file).match("test_*") or Path(file).match("*_test.py"):
            return None
        return next((part for part, patterns in self.parts.items() if _matches(file, patterns)), None)


@dataclass
class Reach:
    """Of one file or of several, in statements. What runs on import is not counted."""

    name: str
    statements: int = 0
    excluded: int = 0  # of those that did not run
    run: int = 0
    never_entered: list[str] = field(default_factory=list)
    not_run: list[int] = field(default_factory=list)  # in the other functions

    @property
    def share(self) -> str:
        return f"{self.run / max(1, self.statements - self.excluded):.0%}"


def reach_of(
    file: str, functions: dict[str, list[Statement]], places: Collection[Place], scope: Scope
) -> Reach:
    reach = Reach(file)
    for function, own in functions.items():
        counted = [each for each in own if each.has_probe and not each.is_def]
        missed = [each for each in counted if not any((file, line) in places for line in each.lines)]
        elsewhere = _on_other_hardware(counted, re.compile(scope.other_hardware))
        is_excluded = any(_matches(name, scope.needs_hardware) for name in (file, f"{file}:{function}"))
        left = [] if is_excluded else [each for each in missed if each.node not in elsewhere]
        reach.statements += len(counted)
        reach.run += len(counted) - len(missed)
        reach.excluded += len(missed) - len(left)
        if left and len(missed) == len(counted):
            reach.never_entered.append(function)
        else:
            reach.not_run += [each.lines[0] for each in left]
    return reach


def unreached_rows(files: list[Reach]) -> Iterator[str]:
    yield "file\tstatements\tneed hardware\trun\tfunctions never entered\tlines not run in the others"
    for each in files:
        lines = " ".join(map(str, sorted(each.not_run)))
        details = [" ".join(each.never_entered), lines] if each.run else ["all", ""]
        yield "\t".join(map(str, [each.name, each.statements, each.excluded, each.run, *details]))


def table_rows(files: list[Reach], scope: Scope, title: str) -> Iterator[str]:
    """In Markdown."""
    yield f"| {title} | Statements | Need hardware | Run, of the rest | Of all | Larger files that run |"
    yield "|---|---|---|---|---|---|"
    by_part = {part: [each for each in files if scope.part_of(each.name) == part] for part in scope.parts}
    entered = [each for each in files if each.run]
    totals = {"**The files that a scenario enters**": entered, "**All**": files}
    for name, own in (by_part | totals).items():
        sums = [sum(getattr(each, key) for each in own) for key in ("statements", "excluded", "run")]
        total = Reach(name, sums[0], sums[1], sums[2])
        large = [each for each in own if name in by_part and each.run and each.statements >= _LISTED]
        listed = ", ".join(f"`{_short(each.name, own)}` {each.share}" for each in large)
        figures = f"{total.statements:,} | {total.excluded:,} | {total.share}"
        yield f"| {name} | {figures} | {total.run / max(1, total.statements):.0%} | {listed} |"


def _short(file: str, others: list[Reach]) -> str:
    """As much of its path as tells it from the others."""
    parts = file.split("/")
    ends = ("/".join(parts[-count:]) for count in range(1, len(parts)))
    return next((end for end in ends if sum(each.name.endswith(f"/{end}") for each in others) == 1), file)


def _matches(name: str, patterns: Collection[str]) -> bool:
    return any(fnmatchcase(name, f"*/{pattern}") for pattern in patterns)


def _on_other_hardware(statements: list[Statement], names: re.Pattern[str]) -> set[ast.AST]:
    def implies_it(test: ast.expr) -> bool:
        if isinstance(test, ast.BoolOp):
            return (any if isinstance(test.op, ast.And) else all)(map(implies_it, test.values))
        return bool(names.fullmatch(ast.unparse(test)))

    conditions = [each.node for each in statements if isinstance(each.node, ast.If)]
    return {
        node
        for each in conditions
        if implies_it(each.test)
        for inner in each.body
        for node in ast.walk(inner)
    }
