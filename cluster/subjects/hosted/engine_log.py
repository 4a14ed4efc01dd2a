"""Counts an engine's own warnings and errors for the summary. Printed, they would bury a hunt's output."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager

from cluster.protocol.errors import whole_words

_LONGEST = 200  # characters
_VARIES = re.compile(r"(?<![a-z])[0-9a-f]*\d[\w.:-]*")  # numbers, ids and addresses


class EngineLog(logging.Handler):
    counters: dict[str, int] | None = None
    when = ""

    def emit(self, record: logging.LogRecord) -> None:
        if self.counters is not None:
            text = whole_words(_VARIES.sub("N", record.getMessage().strip().partition("\n")[0]), _LONGEST)
            key = f"logged.{self.when}{record.levelname} {record.filename}:{record.lineno}: {text}"
            self.counters[key] = self.counters.get(key, 0) + 1


_HANDLER = EngineLog()


def count_log_of(package: str) -> None:
    logger = logging.getLogger(package)
    logger.setLevel(logging.WARNING)
    logger.addHandler(_HANDLER)
    logger.propagate = False


@contextmanager
def counted_in(counters: dict[str, int], when: str = "") -> Iterator[None]:
    """As `logged.<when><level> <file>:<line>: <message>`."""
    _HANDLER.counters, _HANDLER.when = counters, when
    try:
        yield
    finally:
        _HANDLER.counters = None
