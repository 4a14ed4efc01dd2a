"""The check of an engine's host tables, in an exported test."""

from cluster.standins.scripted import run_until
from cluster.subjects.hosted.host_tables import HostTables


def assert_no_request_in(tables: HostTables, table: str) -> None:
    """It is named as `Class.attribute`, and has ten minutes to drop them."""

    def left() -> list[int]:
        return [each.request for each in tables.entries() if each.name == table]

    run_until(lambda: not left())
    assert not left(), f"requests that have ended are kept for ever in {table}"
