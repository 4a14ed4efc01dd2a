"""Streams a JSON, CSV, Parquet or plain-text file as rows of named values."""

import csv
import os
import re
import shutil
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from itertools import chain, islice
from pathlib import Path
from tempfile import NamedTemporaryFile

from cluster.config.text import shown, text_lines
from cluster.protocol.errors import InputError
from cluster.workload.json_rows import json_rows
from cluster.workload.nested import flattened, rows_of
from cluster.workload.row import MAX_LINE_CHARS, Row, check_length, column_key
from cluster.workload.text_tables import SEPARATORS, looks_like_a_table

_HEAD_ROWS = 1000
_HEADER_WITHIN_LINES = 50
_TABLE_SUFFIXES = (".csv", ".tsv")
_LOOKS_LIKE_JSON = re.compile(r'\s*((\[\s*)?\{\s*"[^"\n]*"\s*:|\[ *\n\s*"|\[".*"\]\s*$)')

Recognizer = Callable[[Collection[str]], bool]


class RowFile:
    """It can be read through several times. `head` is its first rows, and `names` their columns by key.

    `is_header` tells a table's header from a title above it, and `expected` says in words what it wants.
    A line of a text file passes for a header only with one of the `telling` columns too. Those of them
    that have dots reach into nested objects.
    """

    def __init__(
        self, path: Path, is_header: Recognizer, expected: str, telling: Collection[str] = ()
    ) -> None:
        self.name, self.container, self.names = str(path), "", dict[str, str]()
        self._path, self._is_header, self._expected, self._telling = path, is_header, expected, telling
        if _is_pipe(path):  # it can be read only once
            self._copy = NamedTemporaryFile()  # noqa: SIM115
            with path.open("rb") as stream:
                shutil.copyfileobj(stream, self._copy)
            self._copy.flush()
            self._path = Path(self._copy.name)
        self._unread: Iterator[Row] | None = self._read()
        self.head = list(islice(self._unread, _HEAD_ROWS))
        if not self.head:
            raise InputError(f"{path} holds no requests")

    def __iter__(self) -> Iterator[Row]:
        if len(self.head) < _HEAD_ROWS:
            return iter(self.head)
        rest, self._unread = self._unread, None
        return chain(self.head, rest) if rest else self._read()

    def _read(self) -> Iterator[Row]:
        rows, paths = self._rows(), [name for name in self._telling if "." in name]
        return (flattened(row, paths, self.names) for row in rows) if paths else rows

    def _rows(self) -> Iterator[Row]:
        file, suffix = self.name, Path(self.name.lower().removesuffix(".gz")).suffix
        if suffix == ".parquet":
            self.container = "Parquet"
            return self._parquet_rows()
        lines = text_lines(self._path, MAX_LINE_CHARS, file)
        top: list[str] = []
        filled: list[tuple[int, str]] = []
        while len(filled) <= _HEADER_WITHIN_LINES and (line := next(lines, None)) is not None:
            top.append(line)
            if line.strip():
                filled.append((len(top), line.removesuffix("\n")))
        lines = chain(top, lines)
        if suffix in (".json", ".jsonl", ".ndjson") or _LOOKS_LIKE_JSON.match("".join(top)):
            self.container = "JSON"
            return json_rows(file, lines, self.names)
        if table := self._find_header(filled, surely_table=suffix in _TABLE_SUFFIXES):
            self.container = "CSV" + (f" from line {table[0]}" if table[0] > filled[0][0] else "")
            return self._table_rows(_whole_lines(file, lines), *table)
        if filled and (suffix in _TABLE_SUFFIXES or looks_like_a_table([line for _, line in filled])):
            first = shown(filled[0][1].strip())
            raise InputError(
                f"{file} line 1: no known header here ({first}) or just below; expected {self._expected}"
                + ". If these lines are prompts, save them as JSON strings" * (suffix not in _TABLE_SUFFIXES)
            )
        self.container = "plain text"
        numbered = enumerate(_whole_lines(file, lines), 1)
        return (
            Row(file, "line", n, {"prompt": line.removesuffix("\n")}) for n, line in numbered if line.strip()
        )

    def _find_header(self, filled: list[tuple[int, str]], surely_table: bool) -> tuple[int, str] | None:
        """The header's line number, and the separator."""
        for place, (number, line) in enumerate(filled[:_HEADER_WITHIN_LINES]):
            below = "".join(text for _, text in filled[place + 1 : place + 2])
            for separator in sorted(SEPARATORS, key=line.count, reverse=True):
                keys = [column_key(name) for name in line.split(separator, 1000)]
                if self._is_header(keys) and (surely_table or self._is_table(keys, separator, below)):
                    return number, separator
        return None

    def _is_table(self, keys: list[str], separator: str, below: str) -> bool:
        """In a text file, a prompt such as "Question, please" must not pass for a header."""
        return (
            (separator == "\t" and len(keys) > 1 and "\t" in below)
            or any(column_key(name) in keys for name in self._telling)
            or not any(self._is_header([key]) for key in keys)
        )

    def _table_rows(self, lines: Iterator[str], header_line: int, separator: str) -> Iterator[Row]:
        csv.field_size_limit(MAX_LINE_CHARS)
        lines, file, line = islice(lines, header_line - 1, None), self.name, header_line
        reader = csv.reader(lines, delimiter=separator, strict=True, skipinitialspace=True)
        try:
            header = next(reader)
            keys = [column_key(name) for name in header]
            self.names.update(zip(keys, map(str.strip, header), strict=True))
            if twice := [key for key, count in Counter(keys).items() if key and count > 1]:
                raise InputError(f"{file} line {line}: the column {shown(self.names[twice[0]])} comes twice")
            line = header_line + reader.line_num
            for cells in reader:
                if len(cells) > len(keys) and any(cell.strip() for cell in cells[len(keys) :]):
                    raise InputError(
                        f"{file} line {line}: {len(cells)} cells under a header of {len(keys)}; "
                        f"put quotes around a value that holds {separator!r}"
                    )
                values = {key: cell for key, cell in zip(keys, cells, strict=False) if cell.strip()}
                if values and cells != header:  # files joined end to end repeat the header
                    yield Row(file, "line", line, values)
                line = header_line + reader.line_num
        except csv.Error as error:
            raise InputError(f"{file} line {line}: not valid CSV ({error}); check its quotes") from None

    def _parquet_rows(self) -> Iterator[Row]:
        import pyarrow as arrow  # slow to import
        from pyarrow.parquet import ParquetFile

        try:
            file = ParquetFile(self._path)
            # Python's dates have no nanoseconds, so dates are read as their text.
            fields = [
                f.with_type(arrow.string()) if arrow.types.is_timestamp(f.type) else f
                for f in file.schema_arrow
            ]
            batches = (batch.cast(arrow.schema(fields)) for batch in file.iter_batches(4096))
            records = chain.from_iterable(batch.to_pylist() for batch in batches)
            for number, record in enumerate(records, 1):
                yield from rows_of(Row(self.name, "row", number, {}), record, self.names)
        except (arrow.ArrowException, OSError) as error:
            raise InputError(f"cannot read {self.name} as Parquet: {error}") from None


def _is_pipe(path: Path) -> bool:
    return os.path.exists(path) and path.is_fifo()  # alone, `is_fifo` raises for a path that cannot be read


def _whole_lines(file: str, lines: Iterator[str]) -> Iterator[str]:
    for number, line in enumerate(lines, 1):
        if len(line) > MAX_LINE_CHARS:
            check_length(file, number, len(line))
        yield line
