"""The check of a connector's host tables, in an exported test."""

import re
from collections.abc import Collection
from typing import Any

from cluster.standins.patching import around
from cluster.subjects.vllm.connector_tables import connector_tables
from cluster.subjects.vllm.export.scripted_engine import Engine


class TableCheck:
    def __init__(self, engine: Engine) -> None:
        self._engine, self._tables = engine, connector_tables(engine.core, _attempt_in)
        around(engine, "add", self._add)

    def assert_no_ended_request(self, pending_tables: Collection[str]) -> None:
        """A request that is in one of those tables is still being worked on."""
        kept = {entry.name for entry in self._tables.forgotten(pending_tables)}
        assert not kept, f"ended requests are kept for ever in {sorted(kept)}"

    def _add(self, add: Any, name: str, *arguments: Any, **keywords: Any) -> None:
        if not self._engine.core.scheduler.requests:
            self._tables.look(arriving=_attempt_in(name) or 0)
        add(name, *arguments, **keywords)


def _attempt_in(text: str) -> int | None:
    """From a request's name, or from its transfer's."""
    found = re.search(r"req(\d+)|\b(\d{6})\b", text)
    return int(found[1] or found[2]) if found else None
