"""Picks a workload's rows as they stream past, and says what was understood of the file."""

import heapq
from collections import Counter, deque
from collections.abc import Callable, Iterator
from itertools import islice
from math import inf
from operator import itemgetter
from pathlib import Path

from cluster.protocol.errors import InputError
from cluster.protocol.workload import MAX_REQUESTS, Workload
from cluster.workload.formats import (
    OTHER_PROMPT_COLUMNS,
    OUTPUT_COLUMNS,
    PROMPT_COLUMNS,
    Format,
    first_of,
    time_column,
)
from cluster.workload.row import Row
from cluster.workload.rows import RowFile
from cluster.workload.sessions import Sessions
from cluster.workload.unused import Unused
from cluster.workload.windows import BIN_S, SUSTAINED_S, Load, Window

_SECOND = 1_000_000  # times here are microseconds
_TOTALS = ("total", "totals", "grand total", "sum", "average", "mean")


class Selection:
    """`rows` are in the order of their times, and `recorded_ns` counts from the first in the window. So it
    is negative for the rows of a warm-up.

    `why_not` says why a row is no request, or nothing. Such rows are left out and counted. `tokens_of` gives
    the tokens of its prompt and its output, by which the busiest window is chosen.
    """

    def __init__(
        self,
        file: RowFile,
        form: Format,
        workload: Workload,
        why_not: Callable[[Row], str | None],
        tokens_of: Callable[[Row], tuple[int, int]],
    ) -> None:
        self._tokens_of = tokens_of
        self._file, self._form, self._workload, self._why_not = file, form, workload, why_not
        self._times = time_column(file, form, workload.time_unit)
        self.sessions = Sessions(file, form, self._times)
        self._read, self._left_out = 0, Counter[str]()
        self._load = Load()
        self._warm_up: list[tuple[int, Row]] = []
        self.heavy_windows: list[Window] = []  # under `start_s: busiest`; the first is the one that was taken
        self._first = self._earliest = self._latest = 0
        self._start_s = 0.0
        self.recorded_ns: list[int] | None = None
        most = min(workload.limit or MAX_REQUESTS + 1, MAX_REQUESTS + 1)
        if self._times:
            timed = self._earliest_in_window(most)
            led_in = sorted(self._warm_up, key=itemgetter(0)) + timed if timed else []
            self.rows = [row for _, row in led_in]
            self.recorded_ns = [(time - timed[0][0]) * 1000 for time, _ in led_in]
        elif workload.has_window:
            raise InputError(f"{file.name} has no {form.time[0]} column for workload.start_s and duration_s")
        else:
            self.rows = list(islice(self._requests(), most))
        self._check_count()
        self.links = self.sessions.links(self.rows)
        self.unused = Unused(file.names)
        self._no_output = 0

    def used(self, number: int, *columns: str) -> None:
        """The row at this place in `rows` became a request, from these columns and its time and link."""
        time = [self._times.column] if self._times else []
        self.unused.columns(self.rows[number], [*columns, *time, *self.links[number].columns])

    def at_least_one(self, output_tokens: int) -> int:
        """A request with no output still had its prompt computed."""
        self._no_output += not output_tokens
        return output_tokens or 1

    def notices(self) -> list[str]:
        file, name = self._file, Path(self._file.name).name
        stopped_early = not self._times and len(self.rows) == self._workload.limit
        facts = [f"{self._form.name} in {file.container}, {'the first ' * stopped_early}{self._read:,} rows"]
        facts += self._timing() if self._times else ["no recorded times"]
        workload, used = self._workload, len(self.rows) - len(self._warm_up)
        if used < self._read - self._left_out.total():
            facts.append(
                f"{used:,} are used" + (f", from {self._start_s:,.0f} s" if workload.start_s else "")
            )
        if workload.warm_up_s and workload.has_window:
            warm_up_s = min(workload.warm_up_s, self._start_s)
            facts.append(
                f"{len(self._warm_up):,} in the {warm_up_s:,.0f} s before the window warm it up"
                + " (the file starts no earlier)" * (warm_up_s < workload.warm_up_s)
            )
        if self.sessions:
            facts.append(f"sessions: {len(self.sessions):,}")
        notices = [f"{name}: {'; '.join(facts)}"]
        notices += [f"{name}: left out {count:,} {why}" for why, count in self._left_out.items()]
        if self._no_output:
            notices.append(f"{name}: rows with no output, which ask for one token: {self._no_output:,}")
        if cut_off := self.sessions.cut_off:
            notices.append(
                f"{name}: rows that do not wait for a request, as it is not among those used: {cut_off:,}"
            )
        if unused := str(self.unused):
            notices.append(f"{name}: did not use {unused}")
        return notices

    def _timing(self) -> list[str]:
        assert self._times
        unit = f"in {self._times.unit} (see workload.time_unit)" if self._times.unit else "as dates"
        span_s = (self._latest - self._earliest) / _SECOND
        facts = [f"{self._times.column} read {unit}, spanning {span_s:,.6g} s"]
        if span_s:
            facts.append(f"mean {(self._load.requests.total() - 1) / span_s:.3g} a second")
        if span_s > 6 * BIN_S:
            length_s = SUSTAINED_S if span_s > 2 * SUSTAINED_S else BIN_S
            start_s, count = self._load.peak(self._load.requests, length_s)
            facts[-1] += f", peak {count / length_s:.3g} in the {length_s} s from {start_s:,.0f} s"
        return facts

    def _earliest_in_window(self, most: int) -> list[tuple[int, Row]]:
        """The window counts from the earliest row. If that was not the first, it takes a second reading."""
        start_s, duration_s = self._workload.start_s, self._workload.duration_s
        if not start_s and not duration_s:
            return heapq.nsmallest(most, self._timed_rows(), key=itemgetter(0))
        if start_s == "busiest":
            deque(self._timed_rows(weigh=True), maxlen=0)  # fills the bins
            self.heavy_windows = self._load.heavy_windows(duration_s or 0)
            self._start_s = self.heavy_windows[0].start_s
        else:
            self._start_s = start_s
            timed = heapq.nsmallest(most, self._in_window(0), key=itemgetter(0))
            if self._earliest == self._first:
                return timed
        return heapq.nsmallest(most, self._in_window(self._earliest - self._first), key=itemgetter(0))

    def _in_window(self, origin: int) -> Iterator[tuple[int, Row]]:
        """`origin` is the time that the window counts from, less the first row's."""
        start = origin + round(self._start_s * _SECOND)
        end = start + (self._workload.duration_s or inf) * _SECOND
        warm_up_start, self._warm_up = start - (self._workload.warm_up_s or 0) * _SECOND, []
        for timed in self._timed_rows():
            if start <= (time := timed[0] - self._first) < end:
                yield timed
            elif warm_up_start <= time < start and len(self._warm_up) < MAX_REQUESTS:
                self._warm_up.append(timed)

    def _timed_rows(self, weigh: bool = False) -> Iterator[tuple[int, Row]]:
        """Reads the file through, and notes its span and its bins."""
        assert self._times
        self._load = load = Load()
        times, bins = self._times, load.requests
        last_turns: dict[str | None, int] = {}
        for row in self._requests():
            session = self.sessions.name_of(row)
            if session in last_turns and row.get(times.column) is None:
                time = last_turns[session]  # a turn with no time of its own stays beside the one before it
            elif bins and row.values.get("waitfor") and row.get(times.column) is None:
                pass  # and one that waits for others stays beside the row above it
            else:
                try:
                    time = times.micros(row)
                except InputError:
                    self._refuse_totals(row)
                    raise
            if session:
                last_turns[session] = time
            if not bins:
                self._first = self._earliest = self._latest = time
            elif time > self._latest:
                self._latest = time
            elif time < self._earliest:
                self._earliest = time
            bins[place := (time - self._first) // (BIN_S * _SECOND)] += 1
            if weigh:
                prompt, output = self._tokens_of(row)
                load.tokens[place] += prompt + output
                load.output_tokens[place] += output
            yield time, row
        load.offset_s = (self._first - self._earliest) / _SECOND

    def _requests(self) -> Iterator[Row]:
        self._read, self._left_out = 0, Counter()
        for self._read, row in enumerate(self._file, 1):  # noqa: B020
            if why := self._why_not(row):
                self._left_out[why] += 1
            else:
                yield row
        self._refuse_totals(row)

    def _refuse_totals(self, row: Row) -> None:
        """Beside a real prompt, a word such as "average" is only a label."""
        cells = list(row.values.values())
        if not self._form.prompt:
            if self._file.container == "JSON" or not first_of(OUTPUT_COLUMNS, row.values):
                return
            if column := first_of(PROMPT_COLUMNS + OTHER_PROMPT_COLUMNS, row.values):
                cells = [row.get(column)]
        if any(str(cell).strip(" :").lower() in _TOTALS for cell in cells):
            raise row.error("this is a row of totals, not a request; remove it")

    def _check_count(self) -> None:
        name, span_s = self._file.name, (self._latest - self._earliest) / _SECOND
        if not self.rows and self._load.requests:
            raise InputError(f"{name} holds no requests: its {span_s:,.1f} s lie outside workload.start_s")
        if not self.rows:
            raise InputError(f"{name} holds no requests: only {next(iter(self._left_out))}")
        if len(self.rows) > MAX_REQUESTS:
            raise InputError(
                f"{name} holds more than the limit of {MAX_REQUESTS:,} requests; "
                "set workload.limit, or workload.start_s and duration_s"
            )
