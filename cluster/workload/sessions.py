"""Which rows follow which: the turns of one `session_id`, as in aiperf, and Dynamo's `wait_for`."""

from collections import Counter
from collections.abc import Sequence
from graphlib import CycleError, TopologicalSorter
from typing import NamedTuple

from cluster.config.text import shown
from cluster.protocol.tags import MAX_POSITIONS
from cluster.workload.columns import NumberColumn, TimeColumn, ids_in
from cluster.workload.formats import Format
from cluster.workload.row import Row
from cluster.workload.rows import RowFile

_DELAYS = ("delay", "tool_wait_ms")


class Link(NamedTuple):
    """Rows are numbered by their place among those that are used."""

    previous: int | None = None  # its session's turn before it
    waits_for: tuple[int, ...] = ()
    delay_ns: int = 0
    columns: tuple[str, ...] = ()  # those that were read for this


class Sessions:
    def __init__(self, file: RowFile, form: Format, times: TimeColumn | None) -> None:
        self._form, self._times = form, times
        self._delays = {column: NumberColumn(file, column, whole=False) for column in _DELAYS}
        self._latest: dict[str, int] = {}  # each session's row
        self.cut_off = 0  # rows that wait for one that is not used

    def __len__(self) -> int:
        return len(self._latest)

    def name_of(self, row: Row) -> str | None:
        name = row.values.get("sessionid") if self._form.has_sessions else None
        return None if name is None else str(name)

    def links(self, rows: Sequence[Row]) -> list[Link]:
        awaited = self._awaited(rows)
        alone = Link(columns=("request_id", "wait_for") if awaited else ())
        links = []
        for number, row in enumerate(rows):
            link, waits_for = alone, awaited.get(number, ())
            if (name := self.name_of(row)) is not None:
                link = Link(self._latest.get(name), columns=(*link.columns, "session_id"))
                self._latest[name] = number
            is_timed = self._times and row.get(self._times.column) is not None
            if link.previous is not None and not waits_for and not is_timed:
                waits_for = (link.previous,)
            if waits_for:
                link = Link(link.previous, waits_for, self._delay_ns(row), link.columns + _DELAYS)
            links.append(link)
        if awaited:
            _refuse_a_circle(rows, links)
        return links

    def _awaited(self, rows: Sequence[Row]) -> dict[int, tuple[int, ...]]:
        named = {
            n: ids_in(row, "wait_for") for n, row in enumerate(rows) if row.values.get("waitfor") is not None
        }
        if not named:
            return {}
        ids = [str(row.get("request_id")).strip() for row in rows]
        numbers, counts = {id_: number for number, id_ in enumerate(ids)}, Counter(ids)
        awaited = {}
        for number, wanted in named.items():
            if twice := [id_ for id_ in wanted if counts[id_] > 1]:
                raise rows[number].error(f"wait_for names {shown(twice[0])}, the request_id of several rows")
            awaited[number] = tuple(dict.fromkeys(numbers[id_] for id_ in wanted if id_ in numbers))
            self.cut_off += any(id_ not in numbers for id_ in wanted)
        return awaited

    def _delay_ns(self, row: Row) -> int:
        delays_ms = {
            name: each.number(row) for name, each in self._delays.items() if row.get(name) is not None
        }
        for name, delay_ms in delays_ms.items():
            if not 0 <= delay_ms <= 1e12:
                raise row.error(f"{name} must be from 0 to 1e12 milliseconds, not {delay_ms:g}")
        return round(sum(delays_ms.values()) * 1e6)


def _refuse_a_circle(rows: Sequence[Row], links: Sequence[Link]) -> None:
    try:
        TopologicalSorter({number: link.waits_for for number, link in enumerate(links)}).prepare()
    except CycleError as error:
        raise rows[error.args[1][0]].error("through wait_for, this request waits for itself") from None


def check_history(row: Row, tokens: int) -> None:
    """Each turn holds all those before it, so an endless session must be refused before it fills memory."""
    if tokens > MAX_POSITIONS:
        raise row.error(
            f"with its session's earlier turns, the prompt is past the limit of {MAX_POSITIONS:,} tokens"
        )
