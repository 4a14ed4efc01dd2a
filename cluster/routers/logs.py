"""The end of a program's log, for a message about that program."""

from pathlib import Path

_LINES = 15
_BYTES = 4000


def last_lines(log: Path) -> list[str]:
    with log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - _BYTES))
        return file.read().decode(errors="replace").splitlines()[-_LINES:]


def last_words(log: Path) -> str:
    lines = "".join(f"\n    {line}" for line in last_lines(log))
    return f"Its log, {log}, ends:{lines}" if lines else f"Its log, {log}, is empty."
