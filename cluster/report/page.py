"""Builds `report.html` from a folder's other files: one page that needs no network."""

import base64
import gzip
import heapq
import json
from functools import cache
from importlib import resources
from pathlib import Path
from typing import Any

import jinja2
import msgspec

from cluster.protocol.errors import InputError
from cluster.report import cases, facts, opening
from cluster.report.charts import RequestRow, measured, run_charts
from cluster.report.comparison import comparison_charts, comparison_table, has_intervals
from cluster.report.headline import headline
from cluster.report.summary import FORMAT, Summary

_SLOWEST = 10
_CONFIG_CHARS = 50_000


def render_report(folder: Path) -> str:
    summary = read_summary(folder)
    rows = _read_requests(folder / "requests.jsonl")
    trace = folder / "trace.json"
    events = _decode(trace.read_bytes(), str(trace))["traceEvents"] if trace.exists() else []
    swept = bool(summary.get("points"))
    charts = comparison_charts(summary) if swept else run_charts(summary, rows, events)
    return _template().render(
        name=folder.resolve().name,
        summary=summary,
        headline=headline(summary),
        violations=[
            (first, alike and facts.more_like_it(alike))
            for first, *alike in facts.like_violations(summary["violations"])
        ],
        facts=facts.facts(summary),
        cases=(cases.HEADER, cases.case_rows(summary)),
        latencies=facts.latency_rows(summary),
        comparison=comparison_table(summary) if swept else None,
        intervals=swept and has_intervals(summary),
        charts=charts,
        wrong=[row for row in rows if row.get("wrong")],
        slowest=heapq.nlargest(_SLOWEST, measured(rows), key=lambda row: row["e2e_ms"] or 0),
        configs={
            name: (folder / name).read_text("utf-8", "replace")[:_CONFIG_CHARS]
            for name in ("repro.yaml", "config.yaml")
            if (folder / name).exists()
        },
        plotly=_packed_plotly() if charts else "",
    )


def _decode(data: bytes, place: str) -> Any:
    try:
        return msgspec.json.decode(data, type=dict)
    except msgspec.DecodeError as error:
        raise InputError(f"{place}: {error}") from None


def read_summary(folder: Path) -> Summary:
    path = folder / "summary.json"
    if not path.is_file():
        raise InputError(f"{folder} is not a run folder: it has no summary.json")
    try:  # unlike msgspec, it reads a lone surrogate, which an error's message may hold
        summary: Summary = msgspec.convert(json.loads(path.read_bytes()), dict)
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        raise InputError(f"{path}: {error}") from None
    if summary.get("format") != FORMAT:
        raise InputError(f"{path} has format {summary.get('format')}, but this kvrig reads format {FORMAT}")
    return summary


def _read_requests(path: Path) -> list[RequestRow]:
    if not path.exists():
        return []
    with path.open("rb") as file:
        rows = (_decode(line, f"{path} line {number}") for number, line in enumerate(file, 1) if line.strip())
        # The outputs are most of a long run's file, and the page shows little of them.
        return [
            row
            | {
                "output_token_ids": None,
                "output_tokens": len(row["output_token_ids"]),
                "text": row["text"][:200],
            }
            for row in rows
        ]


@cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("cluster.report", "."),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "number": facts.number,
        "place": facts.violation_place,
        "heading": opening.heading,
        "opening": opening.opening,
        "is_new": opening.is_new,
        "in_one_line": opening.in_one_line,
    }
    return environment.get_template("page.html")


@cache
def _packed_plotly() -> str:
    """Every run writes a report, so the library goes in compressed, and the browser unpacks it."""
    source = (resources.files("plotly") / "package_data" / "plotly.min.js").read_bytes()
    return base64.b64encode(gzip.compress(source, compresslevel=1, mtime=0)).decode()
