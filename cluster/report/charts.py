"""The charts of a run's report, as Plotly figures. Each is thinned, so a long run's page stays small."""

import html
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from math import ceil, floor, log10
from typing import Any, NamedTuple, TypeVar

import numpy as np

from cluster.report.facts import LATENCIES
from cluster.report.metrics import STAGES
from cluster.report.perfetto import POOL_COUNTER, TraceEvent
from cluster.report.summary import Summary

_POINTS = 1500
_LOG_MARGIN = 0.2  # in powers of ten
_TIMELINE_REQUESTS = 300
_STAGE_COLOURS = dict(zip(STAGES, ("#b8bec7", "#0072b2", "#cc79a7", "#e69f00", "#56b4e9"), strict=True))
_RED = "#c1272d"

RequestRow = dict[str, Any]
_T = TypeVar("_T")


class Chart(NamedTuple):
    title: str
    data: list[dict[str, Any]]
    layout: dict[str, Any]
    width: str = "half"  # a class in the page's style sheet


def label(text: object) -> str:
    """Plotly reads tags in its labels."""
    return html.escape(str(text), quote=False)


def axis(title: str, **settings: Any) -> dict[str, Any]:
    return {"title": {"text": label(title)}, "automargin": True, **settings}


def log_axis(values: Iterable[float | None]) -> dict[str, Any]:
    """Left alone, Plotly labels 200 and 2,000 both as 2, and ends the axis right on an SLO's line."""
    logs = [log10(value) for value in values if value] or [0]
    low, high = min(logs) - _LOG_MARGIN, max(logs) + _LOG_MARGIN
    digits = (1,) if high - low > 4 else (1, 2, 5) if high - low > 1 else (1, 1.5, 2, 3, 5, 7)
    ticks = [digit * 10**power for power in range(floor(low), ceil(high)) for digit in digits]
    return axis("", type="log", range=[low, high], tickvals=ticks, ticktext=[f"{t:,.10g}" for t in ticks])


def threshold(direction: str, value: float | None) -> list[dict[str, Any]]:
    """A dashed line across the chart where `x` or `y` has an SLO's value."""
    across = "y" if direction == "x" else "x"
    line = {"type": "line", "line": {"dash": "dash", "color": _RED, "width": 1}, "label": {"text": "SLO"}}
    place = {f"{direction}0": value, f"{direction}1": value, f"{across}ref": "paper"}
    return [line | place | {f"{across}0": 0, f"{across}1": 1}] if value else []


def measured(rows: Sequence[RequestRow]) -> list[RequestRow]:
    return [row for row in rows if not row.get("warm_up")]


def run_charts(summary: Summary, rows: Sequence[RequestRow], events: Sequence[TraceEvent]) -> list[Chart]:
    if not rows:
        return []
    charts = [
        *_distributions(summary, measured(rows)),
        _request_timeline(summary, rows),
        _pool_use(events),
        _zeroing(summary),
    ]
    if len(rows) > _TIMELINE_REQUESTS:
        charts.append(_ttft_over_time(rows))
    return [chart for chart in charts if chart.data]


def _thinned(values: Sequence[_T]) -> Sequence[_T]:
    return values[:: len(values) // _POINTS + 1]


def _distributions(summary: Summary, rows: Sequence[RequestRow]) -> Iterator[Chart]:
    for key in ("ttft_ms", "tpot_ms", "e2e_ms"):
        values = [row[key] for row in rows if row["status"] == "finished" and row[key] is not None]
        if values:
            shares = np.linspace(0, 100, 201)
            quantiles = np.percentile(values, shares, method="inverted_cdf")
            layout = {
                "xaxis": axis("ms", rangemode="tozero"),
                "yaxis": axis("% of finished requests"),
                "shapes": threshold("x", (summary["slo"] or {}).get(key)),
            }
            curve = {"x": quantiles.tolist(), "y": shares.tolist(), "mode": "lines", "line": {"shape": "hv"}}
            yield Chart(f"Latency: {LATENCIES[key]}", [curve], layout, "third")


def _request_timeline(summary: Summary, rows: Sequence[RequestRow]) -> Chart:
    """Around the first violation's request, or else from the start."""
    focus = next((v["request"] for v in summary["violations"] if v["request"] is not None), 0)
    first = max(0, min(focus - _TIMELINE_REQUESTS // 2, len(rows) - _TIMELINE_REQUESTS))
    shown = rows[first : first + _TIMELINE_REQUESTS]
    numbers = [row["request"] for row in shown]
    # A request that ended before its first token is drawn as waiting.
    splits = [
        row["time_split_ms"] or {"queue": (row["end_ms"] or row["arrival_ms"]) - row["arrival_ms"]}
        for row in shown
    ]
    starts = np.array([row["arrival_ms"] for row in shown]) / 1e3
    data = []
    for stage, colour in _STAGE_COLOURS.items():
        lengths = np.array([split.get(stage, 0) for split in splits]) / 1e3
        bars = {"type": "bar", "orientation": "h", "name": stage, "marker": {"color": colour}}
        data.append(bars | {"y": numbers, "base": starts.tolist(), "x": lengths.tolist()})
        starts += lengths
    marks = defaultdict(list)
    for row in shown:
        for fault in row["faults"]:
            note = label(f"request {row['request']}: at {fault['when']} on {fault['worker']}")
            marks[fault["kind"]].append((fault["at_ms"] / 1e3, row["request"], note))
    for symbol, (kind, points) in enumerate(marks.items()):
        x, y, notes = zip(*points, strict=True)
        marker = {"symbol": symbol, "size": 8, "color": _RED, "line": {"color": "white", "width": 0.5}}
        data.append({"mode": "markers", "name": label(kind), "x": x, "y": y, "text": notes, "marker": marker})
    layout = {
        "barmode": "overlay",
        "height": min(620, 240 + 4 * len(shown)),
        "xaxis": axis("seconds"),
        "yaxis": axis("request", autorange="reversed", zeroline=False),
    }
    part = f" ({len(shown)} of {len(rows):,})" if len(shown) < len(rows) else ""
    return Chart(f"Requests and faults{part}", data, layout, "whole")


def _pool_use(events: Sequence[TraceEvent]) -> Chart:
    workers = {event["pid"]: event["args"]["name"] for event in events if event["name"] == "process_name"}
    samples = defaultdict(list)
    for event in events:
        if event["name"] == POOL_COUNTER:
            samples[workers[event["pid"]]].append((event["ts"] / 1e6, event["args"]["blocks"]))
    data = []
    for worker, points in samples.items():
        x, y = zip(*_thinned(sorted(points)), strict=True)
        data.append(
            {"mode": "lines", "line": {"shape": "hv", "width": 1.5}, "name": label(worker), "x": x, "y": y}
        )
    layout = {"xaxis": axis("seconds"), "yaxis": axis(POOL_COUNTER, rangemode="tozero"), "showlegend": True}
    long = any(len(points) > _POINTS for points in samples.values())
    return Chart("Pool use" + " (a long run keeps each worker's first operations)" * long, data, layout)


def _zeroing(summary: Summary) -> Chart:
    groups = summary["zeroing"]
    data = [
        {"type": "bar", "name": name, "x": list(map(label, groups)), "y": [g[key] for g in groups.values()]}
        for key, name in (("zeroed", "zeroed"), ("exempt", "exempt: a load writes them"))
    ]
    return Chart("New blocks by group", data, {"yaxis": axis("blocks")})


def _ttft_over_time(rows: Sequence[RequestRow]) -> Chart:
    shown = _thinned(rows)
    points = {"x": [row["arrival_ms"] / 1e3 for row in shown], "y": [row["ttft_ms"] for row in shown]}
    layout = {"xaxis": axis("arrival, seconds"), "yaxis": axis("ms", rangemode="tozero")}
    return Chart("TTFT over the run", [points | {"mode": "markers", "marker": {"size": 3}}], layout, "whole")
