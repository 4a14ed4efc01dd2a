"""What a search for the fewest GPUs found: each kind of deployment's cheapest, in words and as a chart."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from cluster.report.charts import Chart, axis, label, log_axis, threshold
from cluster.report.summary import Summary

Point = dict[str, Any]

_CHOSEN = ("workers", "ranks")


def mean(point: Point, metric: str) -> float:
    return point["metrics"][metric]["mean"] or 0


def in_words(point: Point) -> str:
    """Such as `3 prefill (TP4) + 1 decode (TP8)`."""
    workers = point["values"]["workers"]
    return " + ".join(f"{count} {role} ({_ranks(point, role)})" for role, count in workers.items())


def _ranks(point: Point, role: str) -> str:
    return f"{point.get('parallelism', {}).get(role, 'TP')}{point['values']['ranks'][role]}"


def swept(point: Point) -> dict[str, Any]:
    return {key: value for key, value in point["values"].items() if key not in _CHOSEN}


def chosen(point: Point) -> dict[str, Any]:
    return {key: point["values"][key] for key in _CHOSEN}


def cheapest(points: Sequence[Point]) -> Point | None:
    """Of those that meet the SLO. Between equals, the one that meets it most often."""
    holding = [point for point in points if point["holds"]]
    return min(holding, key=lambda point: (mean(point, "gpus"), -mean(point, "slo_attainment")), default=None)


def answer(values: dict[str, Any], best: Point | None) -> dict[str, Any]:
    """An entry of the summary's `fewest_gpus`, for one point of the grid."""
    if best is None:
        return {"values": values, "gpus": None}
    figures = {"gpus": round(mean(best, "gpus")), "attainment": mean(best, "slo_attainment")}
    return {"values": values, **figures, **chosen(best), "deployment": in_words(best)}


def by_kind(summary: Summary) -> dict[str, list[Point]]:
    """Deployments that differ only in their numbers of workers, by name, each kind from its fewest GPUs."""
    kinds = defaultdict(list)
    for point in sorted(summary["points"], key=lambda point: mean(point, "gpus")):
        ranks = ", ".join(f"{role} {_ranks(point, role)}" for role in point["values"]["ranks"])
        kinds["; ".join([*map(str, swept(point).values()), ranks])].append(point)
    return kinds


def trade_off_charts(summary: Summary) -> list[Chart]:
    kinds, slo = by_kind(summary), summary["slo"]
    shown = {
        "slo_attainment": ("SLO attainment against GPUs", "attainment", "whole"),
        "ttft_p90_ms": ("TTFT p90, ms", "ttft_ms", "half"),
        "tpot_p90_ms": ("TPOT p90, ms", "tpot_ms", "half"),
    }
    return [
        Chart(
            title,
            [_line(name, points, metric) for name, points in kinds.items()],
            {
                "height": 380,
                "showlegend": width == "whole",
                "xaxis": axis("GPUs", rangemode="tozero"),
                "yaxis": axis("", tickformat=".0%")
                if metric == "slo_attainment"
                else log_axis([slo.get(target), *(mean(point, metric) for point in summary["points"])]),
                "shapes": threshold("y", slo.get(target)),
            },
            width,
        )
        for metric, (title, target, width) in shown.items()
    ]


def _line(name: str, points: Sequence[Point], metric: str) -> dict[str, Any]:
    return {
        "mode": "lines+markers",
        "name": label(name),
        "x": [mean(point, "gpus") for point in points],
        "y": [point["metrics"][metric]["mean"] for point in points],
        "text": [label(in_words(point)) for point in points],
        "marker": {"size": 8, "symbol": ["circle" if point["holds"] else "circle-open" for point in points]},
    }
