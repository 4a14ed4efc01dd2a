"""Builds a sweep's `summary.json` from its trials."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from msgspec.structs import asdict

from cluster.experiments.sweep.fewest_gpus import Question
from cluster.experiments.sweep.grid import GridPoint
from cluster.experiments.sweep.one_trial import SweepTrial
from cluster.protocol.config import Config, Slo
from cluster.report import trade_off
from cluster.report.comparison import estimate, setting
from cluster.report.exercised import untested
from cluster.report.summary import FORMAT, Summary

_ROUNDING = 1e-9
_ALIKE = (
    "the repeats did not differ, so they give no confidence interval: a recorded trace is the same under "
    "every seed. Sweep workload.start_s to see how its windows vary"
)


def repro_name(trial: SweepTrial) -> str:
    return f"repro-{trial.point}-{trial.repeat}.yaml"


def summarize_sweep(
    config: Config,
    grid: Sequence[GridPoint],
    points: Sequence[GridPoint],
    trials: Iterable[SweepTrial],
    stopped: str | None,
    questions: Sequence[Question] = (),
) -> Summary:
    """`points` are those that were to run: the grid's, or the ones that a search for GPUs chose."""
    done = sorted((t for t in trials if t.point < len(points)), key=lambda trial: (trial.point, trial.repeat))
    shown = [trial for trial in done if points[trial.point].shown]
    measured = defaultdict(list)
    for trial in shown:
        if not trial.violations:
            measured[trial.point].append(trial.metrics)

    def at(trial: SweepTrial) -> str:
        return f"at {{{setting(points[trial.point].values)}}}"

    violations = [
        violation | {"message": f"{violation['message']} ({at(trial)}; {repro_name(trial)} replays it)"}
        for trial in done
        for violation in trial.violations
    ]
    stopped = stopped or (None if violations else untested(_kv_moved(done)))
    everywhere = (
        [text for text in shown[0].warnings if all(text in t.warnings for t in shown)] if shown else []
    )
    elsewhere = (
        f"{at(trial)}: {text}" for trial in shown for text in trial.warnings if text not in everywhere
    )
    notices = list(dict.fromkeys(text for trial in shown for text in trial.notices))
    if any(len(repeats) > 1 and _alike(repeats) for repeats in measured.values()):
        notices.append(_ALIKE)
    if violations and any(point.config.on_violation == "continue" for point in grid):
        notices.append("each trial ended at its first violation: `on_violation: continue` is for kvrig run")
    summary: Summary = {
        "format": FORMAT,
        "ok": not violations and not stopped,
        "complete": not stopped,
        "stopped": stopped,
        "checks": all(point.config.checks for point in grid),
        "violations": violations,
        "warnings": [*everywhere, *dict.fromkeys(elsewhere)],
        "notices": notices,
        "inputs": _inputs(shown),
        "slo": _shared_targets(grid),
        "trials": {"done": len(done), "planned": len(points) * config.repeats},
        "keys": [*(config.sweep or ()), *(("workers", "ranks") if config.fewest_gpus else ())],
        "points": [_point(points[index], repeats) for index, repeats in measured.items()],
    }
    if questions:
        summary["fewest_gpus"] = [_answer(question, summary["points"]) for question in questions]
    return summary


def _kv_moved(trials: Sequence[SweepTrial]) -> dict[str, bool]:
    moved: defaultdict[str, bool] = defaultdict(bool)
    for trial in trials:
        for name, did in trial.kv_moved.items():
            moved[name] |= did
    return moved


def _alike(repeats: Sequence[dict[str, float | None]]) -> bool:
    return all(metrics == repeats[0] for metrics in repeats)


def _point(point: GridPoint, repeats: Sequence[dict[str, float | None]]) -> dict[str, Any]:
    samples = repeats[:1] if _alike(repeats) else repeats
    metrics = {name: estimate([each.get(name) for each in samples]) for name in repeats[0]}
    return {"values": point.values, "repeats": len(repeats), "metrics": metrics}


def _inputs(trials: Sequence[SweepTrial]) -> dict[str, list[str]]:
    """Every model, workload and source of costs that some trial had."""
    found: defaultdict[str, dict[str, None]] = defaultdict(dict)
    for trial in trials:
        for name, text in trial.inputs.items():
            found[name][text] = None
    return {name: list(texts) for name, texts in found.items()}


def _shared_targets(grid: Sequence[GridPoint]) -> dict[str, float | None]:
    """A target that the sweep varies has no one line in a chart."""
    first, *others = (asdict(point.config.slo or Slo()) for point in grid)
    return {key: value for key, value in first.items() if all(other[key] == value for other in others)}


def _answer(question: Question, all_points: Sequence[trade_off.Point]) -> dict[str, Any]:
    """Also marks the points that hold. A search that was cut short gives its cheapest so far."""
    values, config, plan = question.point.values, question.point.config, question.plan
    points = [point for point in all_points if trade_off.swept(point) == values]
    missed = [each.values() for each in question.missed_on_some_window()]
    for point in points:
        point["parallelism"] = {role: config.parallelism(role).name for role in point["values"]["workers"]}
        point["holds"] = (
            trade_off.mean(point, "slo_attainment") >= question.attainment - _ROUNDING
            and trade_off.chosen(point) not in missed
        )
    if plan is None or plan.best is None:
        return trade_off.answer(values, None if plan else trade_off.cheapest(points))
    best = next(point for point in points if trade_off.chosen(point) == plan.best.values())
    each_gpu = config.cost.gpus_per_worker
    windows = [
        window._asdict() | {"attainment": 1 - question.known[plan.best._replace(window=number)].any}
        for number, window in enumerate(question.windows)
    ]
    return trade_off.answer(values, best) | {
        "gpus_range": plan.low and [plan.low.gpus * each_gpu, plan.high and plan.high.gpus * each_gpu],
        "step_error": question.error,
        "windows": windows,
    }
