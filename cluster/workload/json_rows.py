"""Rows from JSON: one list of them, or one after another, on a line each or spread over several."""

import json
import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any

from cluster.config.text import joined, shown
from cluster.protocol.errors import InputError
from cluster.workload.nested import rows_of
from cluster.workload.row import Row, check_length

_MAX_DOCUMENT_CHARS = 2 << 30
_GAP = re.compile(r"(?:\s|(?:#|//)[^\n]*)*+")


def json_rows(file: str, lines: Iterator[str], names: dict[str, str]) -> Iterator[Row]:
    """JSON Lines are streamed. From the first value that is spread over lines, the rest is held at once."""
    for number, line in enumerate(lines, 1):
        try:
            values = list(_values(file, line, number))
        except InputError:
            text = line + "".join(islice(lines, 2))
            if not _is_broken(text):
                text = joined(chain([text], lines), file, _MAX_DOCUMENT_CHARS)
            values = list(_values(file, text, number))
        for unit, place, value in values:
            yield from rows_of(Row(file, unit, place, {}), value, names)


def _is_broken(text: str) -> bool:
    """Whether no further lines could make it JSON."""
    try:
        _DECODER.raw_decode(text.strip())
    except json.JSONDecodeError as error:
        return text.endswith("\n") and error.pos < len(text.strip())
    except (ValueError, RecursionError):
        return True
    return False


def _values(file: str, text: str, line: int) -> Iterator[tuple[str, int, Any]]:
    end = 0
    while (blank := _GAP.match(text, end)) and (start := blank.end()) < len(text):
        first_line, line = line, line + text.count("\n", end, start)
        try:
            value, after = _DECODER.raw_decode(text, start)
        except json.JSONDecodeError as error:
            # A row that was cut short is only noticed on the next line, so name where it began.
            at = first_line + text.count("\n", end, error.pos)
            where = f"line {at}, column {error.colno}"
            place = at if text[start] == "[" else line
            raise InputError(f"{file} line {place}: not valid JSON ({error.msg}: {where})") from None
        except RecursionError:
            raise InputError(f"{file} line {line}: JSON nested too deeply") from None
        except ValueError as error:
            raise InputError(f"{file} line {line}: {error}") from None
        if isinstance(value, list) and not (value and isinstance(value[0], int)):
            yield from (("item", number, item) for number, item in enumerate(value, 1))
        else:
            check_length(file, line, after - start)
            yield "line", line, value
        end, line = after, line + text.count("\n", start, after)


def _without_twins(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for name, value in pairs:
        if values.get(name) not in (None, value):
            raise ValueError(f"the key {shown(name)} comes twice, with different values")
        values[name] = value
    return values


_DECODER = json.JSONDecoder(object_pairs_hook=_without_twins)
