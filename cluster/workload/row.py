"""One row of a user's file, whose columns are found whatever their case or spacing."""

import re
from functools import lru_cache
from typing import Any, NamedTuple

from cluster.protocol.errors import InputError

MAX_LINE_CHARS = 16 << 20


@lru_cache(maxsize=1024)
def column_key(name: str) -> str:
    """`Request tokens`, `request_tokens` and `RequestTokens` are one column."""
    return re.sub(r"[\W_]+", "", name).lower()


class Row(NamedTuple):
    file: str
    unit: str  # "line", "item" or "row"
    number: int
    values: dict[str, Any]  # by `column_key`

    def error(self, cause: str) -> InputError:
        return InputError(f"{self.file} {self.unit} {self.number}: {cause}")

    def get(self, column: str) -> Any:
        """None for an empty cell."""
        return self.values.get(column_key(column))

    @property
    def filled(self) -> list[str]:
        return [key for key, value in self.values.items() if value is not None]

    @property
    def origin(self) -> str:
        return f"{self.file.rpartition('/')[2]} {self.unit} {self.number}"


def check_length(file: str, line: int, chars: int) -> None:
    if chars > MAX_LINE_CHARS:
        raise InputError(f"{file} line {line}: longer than the limit of {MAX_LINE_CHARS:,} characters")
