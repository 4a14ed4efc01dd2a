"""The text of a test function: a recording's lines, made short, and the constants that they use."""

import re
from collections.abc import Iterator, Sequence
from itertools import groupby
from pprint import pformat
from typing import Any

from cluster.protocol.results import Violation

WIDTH = 110
_LONGEST_LOOP = 8  # lines
_LONGEST_TAIL = 20  # routine lines before a hang or a leak
_WAITING = re.compile(r"skip\(.*|\w+\.(run|step)\(\d*\)")
_ROUTINE = re.compile(rf"{_WAITING.pattern}|\w+\.(finish_kernel|finish_copy|receive)\(\d*\)")


def constant(name: str, value: Any) -> str:
    indent = len(name) + 3
    text = pformat(value, width=WIDTH - indent, sort_dicts=False, compact=True)
    return f"{name} = " + text.replace("\n", "\n" + " " * indent)


def function(title: str, lines: Sequence[str]) -> str:
    return f"def test_{title}():\n" + "\n".join(f"    {line}" for line in fold(lines))


def shortened(lines: Sequence[str], violation: Violation) -> list[str]:
    """Without the wait that only follows from the failure, which a fix would change."""
    kept = list(_merged(lines))
    if violation.check in ("progress", "leak", "outcome"):  # `run_to_end` does the waiting
        # Time stands still there while requests advance, so a hang keeps the steps that come before it.
        routine = _WAITING if (violation.check, violation.rule) == ("progress", "") else _ROUTINE
        last = max(at for at, line in enumerate(kept) if not routine.fullmatch(line))
        del kept[last + _LONGEST_TAIL :]
        while _WAITING.fullmatch(kept[-1]):
            kept.pop()
    return kept


def _merged(lines: Sequence[str]) -> Iterator[str]:
    """A step runs the engine's other threads too."""
    pairs = zip(lines, [*lines[1:], ""], strict=True)
    needed = [line for line, then in pairs if not (line.endswith(".run()") and then == f"{line[:-5]}step()")]
    for line, run in groupby(needed):
        count = len(list(run))
        yield from [f"{line[:-1]}{count})"] if count > 1 and line.endswith(".step()") else [line] * count


def prompt_literal(tokens: Sequence[int]) -> str:
    """With each long run of one token as `[token] * count`."""
    runs = [(token, len(list(run))) for token, run in groupby(tokens)]
    pieces = []
    for long, alike in groupby(runs, key=lambda run: run[1] > 3):
        if long:
            pieces += [f"[{token}] * {count}" for token, count in alike]
        else:
            pieces.append(repr([token for token, count in alike for _ in range(count)]))
    return " + ".join(pieces)


def fold(lines: Sequence[str]) -> list[str]:
    """Turns lines that repeat into a loop."""
    folded: list[str] = []
    at = 0
    while at < len(lines):
        times, size = max(
            ((_repeats(lines, at, size), size) for size in range(1, _LONGEST_LOOP + 1)),
            key=lambda loop: (loop[0] - 1) * loop[1],
        )
        if (times - 1) * size > 1:
            folded += [f"for _ in range({times}):", *[f"    {line}" for line in lines[at : at + size]]]
            at += times * size
        else:
            folded.append(lines[at])
            at += 1
    return folded


def _repeats(lines: Sequence[str], at: int, size: int) -> int:
    times = 1
    while lines[at + times * size : at + (times + 1) * size] == lines[at : at + size]:
        times += 1
    return times
