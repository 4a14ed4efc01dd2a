"""The check of a connector's host tables, in an exported test."""

import re

from cluster.standins.scripted import run_until
from cluster.subjects.vllm.connector_tables import connector_tables
from cluster.subjects.vllm.export.scripted_engine import Engine


def assert_no_request_in(engine: Engine, table: str) -> None:
    """It is named as `Class.attribute`, and has ten minutes to drop them."""
    tables = connector_tables(engine.core, _attempt_in)

    def left() -> list[int]:
        return [each.request for each in tables.entries() if each.name == table]

    run_until(lambda: not left())
    assert not left(), f"the ended requests {left()} are kept for ever in {table}"


def _attempt_in(text: str) -> int | None:
    """From a request's name, or from its transfer's."""
    found = re.search(r"req(\d+)|\b(\d{6})\b", text)
    return int(found[1] or found[2]) if found else None
