"""Prints a summary: the verdict, each violation with its block's history, then the figures."""

import os
from collections.abc import Iterable, Sequence
from itertools import zip_longest

from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.table import Table
from rich.text import Text

from cluster.report.cases import HEADER, case_rows
from cluster.report.comparison import comparison_table
from cluster.report.facts import (
    facts,
    latency_rows,
    like_violations,
    more_like_it,
    violation_place,
)
from cluster.report.headline import headline
from cluster.report.opening import as_fixed, heading, in_one_line, is_new, opening
from cluster.report.summary import Summary

_VIOLATIONS_SHOWN = 5
_GAP = 3  # between a table's columns


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """As under `| head`. Left alone, rich exits with 1, which here would mean a violation."""
        os.dup2(os.open(os.devnull, os.O_WRONLY), self.file.fileno())


def printable(text: object) -> str:
    escaped = (c if c.isprintable() or c == "\n" else c.encode("unicode_escape").decode() for c in str(text))
    return "".join(escaped)


def plain(text: object, style: str = "") -> Text:
    """Text that neither rich nor the terminal will act on, whatever a user's file put in it."""
    return Text(printable(text), style)


def say(text: object, style: str = "", stderr: bool = False) -> None:
    """One message, left unwrapped so that a path in it can be copied."""
    _Console(stderr=stderr).print(plain(text, style), soft_wrap=True)


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]], figures: bool = True) -> None:
    """It grows wider than the terminal before it breaks a word or a number, as rich would."""
    table, rows, console = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False), list(rows), _Console()
    columns = [printable("\n".join(column)) for column in zip(header, *rows, strict=True)]
    least = [max(map(cell_len, column.split()), default=0) for column in columns]
    spare = [
        max(map(cell_len, column.split("\n"))) - each for column, each in zip(columns, least, strict=True)
    ]
    room = console.width - sum(least) - _GAP * (len(columns) - 1)
    while sum(spare) > max(room, 0):
        spare[spare.index(max(spare))] -= 1
    for position, name in enumerate(header):
        width = least[position] + spare[position]
        table.add_column(plain(name), justify="right" if position and figures else "left", width=width)
    for row in rows:
        table.add_row(*map(plain, row))
    console.width -= min(room, 0)
    console.print("", table, "", sep="")


def print_verdict(summary: Summary) -> None:
    (title, *lines), tone = headline(summary)
    say(title, {"good": "bold green", "bad": "bold red", "warning": "bold yellow"}[tone])
    for line in lines:
        say(line)
    groups = [] if "findings" in summary else like_violations(summary["violations"])
    for violation, *alike in groups[:_VIOLATIONS_SHOWN]:
        place = violation_place(violation)
        say("")
        if "title" in violation:
            say(heading(violation), "bold red")
        say(f"{violation['check']}{place and f' ({place})'}", "" if "title" in violation else "bold red")
        say(violation["message"])
        for operation in violation.get("history", ()):
            say(f"    {operation}")
        for remark in filter(None, map(violation.get, ("note", "security"))):
            say(remark)
        if alike:
            say(more_like_it(alike))
    if len(groups) > _VIOLATIONS_SHOWN:
        say(f"\n{len(groups) - _VIOLATIONS_SHOWN} more kinds are in summary.json")


def _print_findings(summary: Summary) -> None:
    findings = summary.get("findings", ())
    for finding, violation in zip_longest(
        filter(is_new, findings), summary["violations"] if findings else ()
    ):
        first, *lines = opening(finding)
        say(f"\n{first}", "bold red")
        history = violation["history"] if violation and violation["block"] is None else ()  # such as a stack
        say("\n".join([*lines, "", *finding["story"], *[f"    {line}" for line in history]]))
    on_base = [finding for finding in findings if finding.get("on_base")]
    if others := [finding for finding in findings if not (is_new(finding) or finding in on_base)]:
        say("".join(f"\n{in_one_line(finding)}" for finding in others))
    if fixed := summary.get("fixed"):
        say("".join(f"\n{as_fixed(finding)}" for finding in fixed), "green")
    if on_base:
        names = [finding["id"] for finding in on_base[:_VIOLATIONS_SHOWN]]
        more = f", and {len(on_base) - len(names)} more in summary.json" * (len(on_base) > len(names))
        say(f"\nAlso on the base, and so not the change's: {', '.join(names)}{more}")


def print_details(summary: Summary) -> None:
    _print_findings(summary)
    for warning in summary.get("warnings", ()):
        say(f"warning: {warning}", "yellow")
    for notice in summary.get("notices", ()):
        say(f"note: {notice}")

    grid = Table.grid(padding=(0, 2))
    for label, text in facts(summary).items():
        grid.add_row(plain(label, "bold"), plain(text))
    if grid.rows:
        _Console().print("", grid, sep="")
    if rows := case_rows(summary):
        print_table(HEADER, rows, figures=False)
    if summary.get("points"):
        print_table(*comparison_table(summary))
    if rows := latency_rows(summary):
        print_table(("Latency, ms", "mean", "p50", "p90", "p99"), rows)
