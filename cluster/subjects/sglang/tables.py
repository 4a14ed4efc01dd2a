"""Finds the requests in the host tables of SGLang's scheduler, its queues and its transfer backend."""

import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from cluster.subjects.hosted.host_tables import HostTables
from cluster.subjects.sglang.model.server import Server, number_of

_MODULES = ("sglang.srt.disaggregation", "sglang.srt.managers.scheduler", "sglang.srt.mem_cache")
_RID = re.compile(r"(\d+)\.")


class SchedulerTables(HostTables):
    """SGLang names a request by its id or by its bootstrap room, and keeps sets of rooms for each peer."""

    def __init__(self, server: Server, request_of: Callable[[int], int | None]) -> None:
        """`request_of` takes the number of an attempt."""
        super().__init__(
            [rank.scheduler for rank in server.ranks],
            self._named_by,
            lambda module: module.startswith(_MODULES),
        )
        self._request_of = request_of

    def attributes(self, owner: Any) -> Iterable[tuple[str, Any]]:
        slots = getattr(owner, "__struct_fields__", None) or getattr(owner, "__slots__", ())
        return [*super().attributes(owner), *[(name, getattr(owner, name, None)) for name in slots]]

    def texts(self, table: Iterable[Any]) -> Iterator[str]:
        nested = [each for each in table.values() if type(each) is set] if isinstance(table, dict) else []
        for members in table, *nested:
            yield from super().texts(members)
            yield from (
                f"{number_of(each)}." for each in members if type(each) is int and number_of(each) >= 0
            )

    def _named_by(self, text: str) -> int | None:
        rid = _RID.fullmatch(text)
        return self._request_of(int(rid[1])) if rid else None
