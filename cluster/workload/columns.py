"""Reads a column of counts or times, in whichever spelling the column as a whole shows it uses."""

import re
from collections.abc import Iterable
from datetime import UTC, datetime, timedelta, timezone
from functools import cached_property
from typing import Any

from dateutil import parser

from cluster.config.text import shown
from cluster.workload.row import Row

_NUMBER = re.compile(r"[-+]?[\d.,]*\d[.,]?([eE][-+]?\d+)?")
_THOUSANDS_MARK = {".": ",", ",": "."}  # by the decimal mark
_SPELLINGS = {
    point: re.compile(rf"[-+]?([1-9]\d{{0,2}}(\{mark}\d{{3}})+(?![eE])|\d*)(\{point}\d*)?([eE][-+]?\d+)?")
    for point, mark in _THOUSANDS_MARK.items()
}
_DAY_OR_MONTH_FIRST = re.compile(r"(\d{1,2})[./-](\d{1,2})[./-]\d{2}")
_CLOCK_OR_CALENDAR = re.compile(r"\d[:/-]\d")
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_LOCAL_EPOCH = _EPOCH.replace(tzinfo=None)
_MICROSECOND = timedelta(microseconds=1)

SECONDS_IN = {"d": 86_400, "s": 1, "ms": 1e-3, "us": 1e-6, "ns": 1e-9}


class NumberColumn:
    """The file is searched for the column's decimal mark only if a cell has a mark, and until one is sure."""

    def __init__(self, rows: Iterable[Row], column: str, whole: bool) -> None:
        self._rows, self._column, self._whole = rows, column, whole

    def count(self, row: Row, least: int = 1) -> int:
        value = self.number(row)
        if value < least or not value.is_integer():
            found = shown(row.get(self._column))
            raise row.error(f"{self._column} must be a whole number, at least {least}, not {found}")
        return int(value)

    def number(self, row: Row) -> float:
        cell = _cell(row, self._column)
        text = cell if isinstance(cell, str) and cell.isdecimal() else self._text(row, cell)
        if type(cell) is not float and ("." in text or "," in text):
            self._fitting(row, text, [self._point])
            text = text.replace(_THOUSANDS_MARK[self._point], "").replace(self._point, ".")
        if abs(number := float(text)) > 1e19:
            raise row.error(f"{self._column} is too large: {shown(text)}")
        return number

    def _text(self, row: Row, cell: Any) -> str:
        if not _NUMBER.fullmatch(text := str(cell)) and not _NUMBER.fullmatch(text := _squeezed(cell)):
            raise row.error(f"{self._column} must be a number, not {shown(cell)}")
        return text

    def _fitting(self, row: Row, text: str, points: list[str]) -> list[str]:
        if not (points := [point for point in points if _SPELLINGS[point].fullmatch(text)]):
            raise row.error(
                f"{self._column} is {shown(text)}, but no decimal mark fits both it and the other rows"
            )
        return points

    @cached_property
    def _point(self) -> str:
        unsure: tuple[Row, str] | None = None  # the first like 1,234 or 1.234
        all_in_thousands, largest_plain = True, 0.0
        for row in self._rows:
            if (cell := row.get(self._column)) is None:
                continue
            text = self._text(row, cell)
            if len(points := ["."] if type(cell) is float else self._fitting(row, text, [".", ","])) == 1:
                return points[0]
            if marked := "." in text or "," in text:
                unsure = unsure or (row, text)
            else:
                largest_plain = max(largest_plain, float(text))
            all_in_thousands &= marked and text.endswith("000")
        assert unsure
        row, text = unsure
        mark = "." if "." in text else ","
        if self._whole and not all_in_thousands:
            return _THOUSANDS_MARK[mark]  # a count has no fraction, so the mark groups thousands
        if not self._whole and mark == "." and not 0 < largest_plain < 1000:  # not as in 5, 118, 1.850
            return "."
        raise row.error(
            f"{self._column} is {text}, where {mark!r} may mark decimals or thousands; write it plainly"
        )


class TimeColumn:
    """`first` is the first row that has a time. With no `unit`, the column should hold dates."""

    def __init__(self, rows: Iterable[Row], first: Row, column: str, unit: str | None, stated: bool) -> None:
        self.column, self._rows = column, rows
        self._numbers = NumberColumn(rows, column, whole=False)
        text = _squeezed(_cell(first, column))
        self.unit: str | None = None  # stays so for dates
        if _NUMBER.fullmatch(text) or (unit and not _CLOCK_OR_CALENDAR.search(text)):
            number = self._numbers.number(first)
            if unit and not stated and number * SECONDS_IN[unit] >= 1e10:  # centuries, so a finer Unix time
                unit = None
            self.unit = unit or _unix_unit(first, column, number)
        else:
            self._zoned = self._date(first).tzinfo is not None

    def micros(self, row: Row) -> int:
        if self.unit:
            return round(self._numbers.number(row) * (1e6 * SECONDS_IN[self.unit]))
        date = self._date(row)
        if (date.tzinfo is not None) != self._zoned:
            raise row.error(f"some values of {self.column} have a time zone and some have none")
        return (date - (_EPOCH if self._zoned else _LOCAL_EPOCH)) // _MICROSECOND

    def _date(self, row: Row) -> datetime:
        text = str(_cell(row, self.column)).strip()
        try:
            return datetime.fromisoformat(text)
        except ValueError:
            pass
        day_first = not text[:4].isdigit() and self._day_first
        try:
            date = parser.parse(text, default=datetime.min, dayfirst=day_first, tzinfos=_zone)
        except (ValueError, ArithmeticError):
            date = datetime.min
        if date.year == datetime.min.year:  # also a time alone, as a spreadsheet leaves of a date
            example = "2023-11-16 18:15:46.68"
            raise row.error(f"{self.column} must be a date and time such as {example}, not {shown(text)}")
        return date

    @cached_property
    def _day_first(self) -> bool:
        matches = ((row, _DAY_OR_MONTH_FIRST.match(str(row.get(self.column)).strip())) for row in self._rows)
        pairs = {(int(match[1]), int(match[2])): row for row, match in matches if match}
        day_first = any(first > 12 for first, _ in pairs)
        month_first = any(second > 12 for _, second in pairs)
        if day_first == month_first and len(pairs) > 1:  # within one day, the order changes no gap
            row = list(pairs.values())[1]
            found = shown(row.get(self.column))
            raise row.error(f"{self.column} is {found}: is the day or the month first? Use YYYY-MM-DD")
        return day_first


def ids_in(row: Row, column: str) -> list[str]:
    """A list of numbers or names. A CSV cell may leave out the brackets."""
    ids = row.get(column)
    if isinstance(ids, str):
        return re.findall(r"""[^\s,\[\]"']+""", ids)
    ids = ids if isinstance(ids, list) else [ids]
    if not all(isinstance(id_, float | int | str) for id_ in ids):
        raise row.error(f"{column} must be a list of numbers or names, not {shown(row.get(column))}")
    return [str(int(id_) if isinstance(id_, float) and id_.is_integer() else id_).strip() for id_ in ids]


def _cell(row: Row, column: str) -> Any:
    if (value := row.get(column)) is None:
        raise row.error(f"no value for {column}")
    return value


def _squeezed(value: Any) -> str:
    """Spaces and apostrophes only ever group digits."""
    return re.sub(r"(?<=\d)[\s'\u2019](?=\d{3}(?!\d))", "", str(value).strip().lstrip("'"))


def _unix_unit(row: Row, column: str, number: float) -> str:
    """Only one unit puts a Unix time between 2001 and 2286."""
    for unit in ("s", "ms", "us", "ns"):
        if 1e9 <= number * SECONDS_IN[unit] < 1e10:
            return unit
    raise row.error(f"{column} is {shown(row.get(column))}, in no known unit; set workload.time_unit")


def _zone(name: str | None, offset_s: int | None) -> timezone | None:
    if name and offset_s is None:
        raise ValueError(f"{name} is several time zones' abbreviation")
    return None if offset_s is None else timezone(timedelta(seconds=offset_s))
