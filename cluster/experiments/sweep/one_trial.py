"""One point of a sweep with one seed: a run and, if the SLO asks for it, a search over rates."""

from typing import Any, NamedTuple

from msgspec import Struct, field
from msgspec.structs import replace

from cluster.config.file import dump_config, with_values
from cluster.driver.experiment import prepare
from cluster.experiments.sweep.rate_search import highest_rate
from cluster.protocol.config import Config
from cluster.protocol.errors import raise_if_stopped
from cluster.protocol.results import CutShort
from cluster.report.comparison import trial_metrics
from cluster.report.exercised import kv_loaded, untested
from cluster.report.facts import cost_facts
from cluster.report.summary import Summary, summarize
from cluster.runtime.launch import launch


class Task(NamedTuple):
    point: int
    repeat: int
    config: Config  # with this repeat's seed


class SweepTrial(Struct, kw_only=True):
    """A line of `trials.jsonl`."""

    point: int
    repeat: int
    seed: int
    metrics: dict[str, float | None]
    warnings: list[str]
    violations: list[dict[str, Any]]
    notices: list[str] = field(default_factory=list)
    inputs: dict[str, str] = field(default_factory=dict)  # its model, workload and costs, in words
    kv_moved: dict[str, bool] = field(default_factory=dict)  # whether each named connector loaded any
    repro: str | None = None  # the config of the run that had the violations


class _Violated(Exception):
    def __init__(self, config: Config, summary: Summary) -> None:
        self.config, self.summary = config, summary


def run_trial(task: Task, address: str | None = None) -> SweepTrial:
    config = task.config
    trial = SweepTrial(
        point=task.point, repeat=task.repeat, seed=config.seed, metrics={}, warnings=[], violations=[]
    )
    try:
        summary, trial.kv_moved = _run(config, address)
        trial.metrics, trial.warnings = trial_metrics(summary), summary["warnings"]
        if idle := untested(trial.kv_moved):
            trial.warnings.append(idle)
        trial.notices, trial.inputs = summary["notices"], _inputs(config, summary)
        if config.slo and (target := config.slo.attainment):
            rate = highest_rate(
                lambda rate: _attainment_at(rate, config, address) >= target,
                guess=min(max(summary["requests_per_s"], 0.01), 1e5),
                halvings=12 if config.runtime == "sim" else 3,  # live, each takes twice as long as the last
            )
            trial.metrics = {
                "max_rate": rate,
                "max_rate_per_gpu": rate and rate / config.gpus,
            } | trial.metrics
            if rate is None:
                trial.warnings.append("the SLO holds at every rate tried: too few requests to overload it")
    except _Violated as violated:
        trial.violations, trial.repro = violated.summary["violations"], dump_config(violated.config)
    return trial


def _inputs(config: Config, summary: Summary) -> dict[str, str]:
    workload, requests = config.workload, summary["requests"]["submitted"] - summary["warm_up_requests"]
    source = workload.file or ("synthetic" if workload.synthetic else "written in the config")
    facts = cost_facts(summary["costs"])
    inputs = {"model": config.model, "workload": f"{source}, {requests:,} requests"}
    inputs["costs"] = facts.get("Costs", "measured live")
    if error := facts.get("Expected error"):
        inputs["expected error"] = f"{'colocated' if config.workers.colocated else 'split'}: {error}"
    return inputs


def _attainment_at(rate: float, config: Config, address: str | None) -> float:
    summary, _ = _run(with_values(config, {"workload.rate": rate, "workload.time_scale": 1}), address)
    return float(summary["slo"]["attainment"])


def _run(config: Config, address: str | None) -> tuple[Summary, dict[str, bool]]:
    """A connector may have nothing to do at one point, so only the whole sweep says if it was tested."""
    experiment = prepare(replace(config, on_violation="stop"))  # so that the sweep can save it at once
    try:
        result = launch(experiment, address)
    except CutShort as error:
        if not error.result.violations:
            raise
        result = error.result
    summary = summarize(experiment, result, wall_s=0)
    if result.violations:
        raise _Violated(config, summary)
    raise_if_stopped(result.stopped)
    return summary, kv_loaded(config, result.counters)
