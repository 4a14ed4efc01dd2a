"""Tells from a file's columns which tool wrote it, and so what its rows and times mean."""

import re
from collections.abc import Collection, Iterable
from itertools import product
from pathlib import Path
from typing import NamedTuple

from cluster.protocol.errors import InputError
from cluster.protocol.workload import Columns
from cluster.workload.columns import SECONDS_IN, NumberColumn, TimeColumn
from cluster.workload.row import column_key
from cluster.workload.rows import RowFile

PROMPT_COLUMNS = ("prompt_token_ids", "prompt", "messages", "conversations", "question")
# A trace's lengths come before these.
OTHER_PROMPT_COLUMNS = ("text", "text_input", "instruction", "chat_messages", "conversation")
OUTPUT_COLUMNS = (
    "max_tokens", "max_completion_tokens", "output_tokens", "output_length", "output_tokens_count",
    "completion_tokens_count",
)  # fmt: skip
_TIME_COLUMNS = ("timestamp", "arrived_at", "relative_timestamp")
_UNIT_SUFFIXES = {
    "": None, "s": "s", "sec": "s", "seconds": "s", "ms": "ms", "milliseconds": "ms", "us": "us", "ns": "ns",
}  # fmt: skip
_AIPERF_COLUMNS = ("output_length", "text", "text_input", "session_id", "delay", "payload")
_NEVER_AIPERFS = ("prompt_token_ids", "prompt", "conversations", "question")  # except inside its `payload`
_ONLY_IN_MS = ("session_id", "request_id", "wait_for")  # in traces for aiperf and Dynamo
_SPREADSHEET_DAYS = (25_569, 73_051)  # 1970 to 2100


class Format(NamedTuple):
    name: str
    time: tuple[str, ...]
    unit: str | None  # of the time column; None where it holds dates
    prompt: str = ""  # the columns of a trace's two lengths
    output: str = ""  # in a prompt file, only if the user names it
    sign: str = ""  # a column that tells it from the next format
    hash_block_tokens: int = 512
    hash_ids: str = "hash_ids"
    partial_block_hashed: bool = True  # whether a prompt's last block has an id even if it is not full
    failed_without: tuple[str, ...] = ()  # a row with no tokens in one of these columns logs a failure
    text: tuple[str, ...] = ()  # the columns that the user names as the prompt
    has_sessions: bool = False  # as aiperf means them. BurstGPT's `Session ID`, for one, changes no length


TRACES = (
    Format("Azure trace", ("TIMESTAMP",), None, "ContextTokens", "GeneratedTokens"),
    Format(
        "Bailian trace", ("timestamp",), "s", "input_length", "output_length",
        sign="parent_chat_id", hash_block_tokens=16,
    ),
    Format(
        "Mooncake or aiperf trace", ("timestamp",), "ms", "input_length", "output_length", has_sessions=True
    ),
    Format("Vidur trace", ("arrived_at",), "s", "num_prefill_tokens", "num_decode_tokens"),
    Format("Splitwise trace", ("arrival_timestamp",), "s", "prompt_size", "token_size"),
    Format(
        "BurstGPT trace", ("Timestamp",), "s", "Request tokens", "Response tokens",
        failed_without=("Request tokens", "Response tokens"),
    ),
    Format(
        "Weka trace", ("t",), "s", "in", "out",
        sign="hash_ids", hash_block_tokens=64, partial_block_hashed=False, failed_without=("in",),
    ),
)  # fmt: skip
_PROMPTS = Format("prompts", _TIME_COLUMNS, "s", has_sessions=True)
_AIPERF_PROMPTS = Format("aiperf prompts", _TIME_COLUMNS, "ms", has_sessions=True)

USE_COLUMNS = "For any other names, set workload.columns"
_EXPECTED = (
    f"a column named {', '.join(PROMPT_COLUMNS + OTHER_PROMPT_COLUMNS)}, or those of a trace: "
    + "; ".join(f"{trace.time[0]}, {trace.prompt}, {trace.output}" for trace in TRACES if not trace.sign)
    + f". {USE_COLUMNS}"
)


def first_of(columns: Iterable[str], keys: Collection[str]) -> str | None:
    return next((column for column in columns if column_key(column) in keys), None)


def open_workload(path: Path, columns: Columns | None) -> tuple[RowFile, Format]:
    named = columns.names if columns else ()

    def is_header(keys: Collection[str]) -> bool:
        return bool(first_of((*named, *PROMPT_COLUMNS, *OTHER_PROMPT_COLUMNS), keys) or _trace(keys))

    expected = f"those of workload.columns: {', '.join(named)}" if named else _EXPECTED
    file = RowFile(path, is_header, expected, (*OUTPUT_COLUMNS, *_TIME_COLUMNS, *named))
    if missing := [name for name in named if column_key(name) not in file.names]:
        found = ", ".join(file.names.values())[:300] or "none: it was read as plain text"
        raise InputError(f"workload.columns: {file.name} has no column {missing[0]}; it has {found}")
    keys = file.head[0].values if file.container == "JSON" else file.names
    form = _AIPERF_PROMPTS if _is_aiperfs(file) else _PROMPTS
    if not first_of(PROMPT_COLUMNS, keys):
        form = _trace(keys) or form
    form = _with_columns(file, form, columns) if columns else form
    if not form.prompt and not form.text:
        _refuse_lengths_as_prompts(file)
    return file, form


def _with_columns(file: RowFile, form: Format, columns: Columns) -> Format:
    """What the user does not name is found as usual."""
    if columns.prompt:
        form = (_PROMPTS if form.prompt else form)._replace(text=columns.prompt_parts)
    elif (length := columns.prompt_tokens) and column_key(length) != column_key(form.prompt):
        if not (output := columns.output_tokens or form.output or first_of(OUTPUT_COLUMNS, file.names)):
            raise InputError(f"workload.columns.output_tokens: say which column of {file.name} holds them")
        form = (form if form.prompt else Format("trace", _TIME_COLUMNS, "s"))._replace(
            prompt=length, output=output, failed_without=(length,)
        )
    if columns.time and not first_of(form.time, [column_key(columns.time)]):
        ending = re.split(r"[\W_]+|(?<=[a-z])(?=[A-Z])", columns.time.rstrip(")] "))[-1].lower()
        form = form._replace(unit=_UNIT_SUFFIXES.get(ending) or "s")
    return form._replace(
        time=(columns.time,) if columns.time else form.time,
        output=columns.output_tokens or form.output,
        hash_ids=columns.hash_ids or form.hash_ids,
    )


def _refuse_lengths_as_prompts(file: RowFile) -> None:
    column = first_of(PROMPT_COLUMNS[1:] + OTHER_PROMPT_COLUMNS, file.names)
    if column and len(file.names) > 1 and all(str(row.get(column)).strip().isdecimal() for row in file.head):
        raise InputError(
            f"{file.name}: {column} holds only numbers; set workload.columns.prompt_tokens to it if they are "
            "lengths, or workload.columns.prompt if they are text"
        )


def _is_aiperfs(file: RowFile) -> bool:
    if first_of(_NEVER_AIPERFS, file.names) and "payload" not in file.names:
        return False
    signs = _AIPERF_COLUMNS if file.container in ("JSON", "Parquet") else ["output_length"]
    return bool(first_of(signs, file.names))


def time_column(file: RowFile, form: Format, stated_unit: str | None) -> TimeColumn | None:
    """Its name may end in a unit, as `timestamp (ms)` does. `workload.time_unit` wins over that."""
    for name, (suffix, named_unit) in product(form.time, _UNIT_SUFFIXES.items()):
        key = column_key(name) + suffix
        first = next((row for row in file.head if row.values.get(key) is not None), None)
        if first is None or file.names[key].lower() == f"{name.lower()}s":  # a plural is no unit
            continue
        unit = stated_unit or named_unit
        # aiperf's milliseconds go by the name `timestamp` alone.
        if not form.prompt and first_of(_TIME_COLUMNS[1:], [column_key(name)]):
            unit = unit or "s"
        column = TimeColumn(file, first, file.names[key], unit or form.unit, stated=bool(stated_unit))
        if not unit and form.unit and column.unit == form.unit:
            _refuse_a_doubtful_unit(file, form, column)
        return column
    return None


def _trace(keys: Collection[str]) -> Format | None:
    """By the two length columns. Vidur's length-only files, for one, have no times."""
    for trace in TRACES:
        if all(column_key(name) in keys for name in (trace.prompt, trace.output, trace.sign) if name):
            return trace
    return None


def _refuse_a_doubtful_unit(file: RowFile, form: Format, times: TimeColumn) -> None:
    column = NumberColumn(file, times.column, whole=False)
    numbers = [column.number(row) for row in file.head if row.get(times.column) is not None]
    if all(number.is_integer() for number in numbers) or numbers[0] * SECONDS_IN[form.unit or "s"] > 1e9:
        return
    if (
        form.prompt
        and form.unit == "ms"
        and column_key(times.column) == "timestamp"
        and not first_of(_ONLY_IN_MS, file.names)
    ):
        doubt = "has fractions: guidellm would read it as seconds (s), and aiperf as milliseconds (ms)"
    elif form not in TRACES and _could_be_days(min(numbers), max(numbers)):
        doubt = "may hold seconds (s), or a spreadsheet's dates, which count days (d)"
    else:
        return
    raise InputError(f"{file.name}: {times.column} {doubt}; set workload.time_unit")


def _could_be_days(first: float, last: float) -> bool:
    return _SPREADSHEET_DAYS[0] < first and last < _SPREADSHEET_DAYS[1] and last - first < 31
