"""Keeps the names of the columns and message keys whose values went into no request."""

from collections.abc import Iterable

from cluster.workload.row import Row, column_key

_MOST_NAMES = 100


class Unused:
    """It looks at each row, since `text` may be one row's prompt and sit beside a `prompt` in the next."""

    def __init__(self, spellings: dict[str, str]) -> None:
        self._spellings = spellings
        self._names: dict[str, None] = {}

    def columns(self, row: Row, used: Iterable[str]) -> None:
        keys = set(map(column_key, used))
        for key, value in row.values.items():
            if key not in keys:
                self.add(self._spellings.get(key, key) or "a column with no name", value)

    def add(self, name: str, value: object) -> None:
        if value not in (None, "", [], {}):
            self._names[name] = None

    def __str__(self) -> str:
        names, more = [name[:60] for name in self._names], len(self._names) - _MOST_NAMES
        return ", ".join(names[:_MOST_NAMES]) + f" and {more:,} more" * (more > 0)
