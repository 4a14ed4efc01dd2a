"""Puts an exported test together from a recording."""

import ast
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from cluster.protocol.results import HOST_TABLE, Violation
from cluster.standins import scripted
from cluster.subjects.export.recorder import Recorder
from cluster.subjects.export.script import constant, function
from cluster.subjects.export.source import Import, name_of, paste_together

_CHECKS = {  # the test's name, and what its failure says
    "outcome": ("no_request_fails", "with an error"),
    "progress": ("every_request_ends", "never come to rest"),
    "leak": ("all_is_given_back", "never come to rest"),
    "crash": ("the_engine_survives", "Error"),
    "reuse": ("decode_uses_its_hand_off", "computes its prompt again"),
}
_HOST_TABLE = ("ended_requests_are_forgotten", "are kept for ever")
_ANY_OTHER = ("the_kv_cache_stays_intact", "is corrupted")
_PRELUDE = '''"""Fails on {engine}. It needs no GPU and no weights. Run it in a process of its own.

The scheduler, its caches and its transfer protocol are the engine's own. The code below the test stands in
for the model, the GPU's streams, threads, time, sockets and the transfer library.
"""

# ruff: noqa
from __future__ import annotations

import os

{variables}
os.environ.update(VARIABLES)

'''


def _words(violation: Violation) -> tuple[str, str]:
    return _HOST_TABLE if violation.rule.startswith(HOST_TABLE) else _CHECKS.get(violation.check, _ANY_OTHER)


def fails_with(violation: Violation) -> str:
    """A crash must be at the same line."""
    crash = re.search(r"\w+\.py:\d+", violation.message) if violation.check == "crash" else None
    return crash[0] if crash else _words(violation)[1]


def last_assertions(violation: Violation) -> list[str]:
    """They follow `run_to_end`."""
    by_check = {"progress": "assert_at_rest()", "leak": "assert_at_rest()", "race": "assert_no_race()"}
    return [by_check[violation.check]] if violation.check in by_check else []


def source_of(
    recorder: Recorder,
    violation: Violation,
    lines: Sequence[str],
    *,
    engine: str,
    variables: dict[str, str],
    first_import: str,
    called: Iterable[Any],
    first_calls: Sequence[Callable[[], None]] = (),
) -> str:
    """`called` are the functions and classes that `lines` name, other than those of the scripted host."""
    body = function(_words(violation)[0], lines)
    named = {each.id for each in ast.walk(ast.parse(body)) if isinstance(each, ast.Name)}
    constants = [constant(name, value) for name, value in recorder.constants.items() if name in named]
    used = [
        *map(name_of, called),
        *[Import(scripted.__name__, name) for name in sorted(named & set(vars(scripted)))],
    ]
    prelude = _PRELUDE.format(engine=engine, variables=constant("VARIABLES", variables))
    test = "\n".join(constants) + f"\n\n\n{body}"
    return paste_together(prelude, test, used, [*first_calls, *recorder.installers()], first_import)
