"""A connector's host tables, in an exported test."""

import re

from cluster.subjects.hosted.host_tables import HostTables
from cluster.subjects.vllm.connector_tables import connector_tables
from cluster.subjects.vllm.export.scripted_engine import Engine


def tables_of(engine: Engine) -> HostTables:
    return connector_tables(engine.core, _attempt_in)


def _attempt_in(text: str) -> int | None:
    """From a request's name, or from its transfer's."""
    found = re.search(r"req(\d+)|\b(\d{6})\b", text)
    return int(found[1] or found[2]) if found else None
