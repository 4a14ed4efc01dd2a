"""Runs the search for the fewest GPUs at each point of a sweep."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from statistics import fmean
from typing import Any

from cluster.config.file import with_values
from cluster.driver.experiment import Experiment, prepare
from cluster.experiments.sweep.gpu_range import Plan, RangeSearch
from cluster.experiments.sweep.gpu_search import Deployment, GpuSearch, Misses, Search
from cluster.experiments.sweep.grid import GridPoint
from cluster.experiments.sweep.one_trial import SweepTrial
from cluster.protocol.cost import Parallelism
from cluster.protocol.errors import InputError
from cluster.protocol.ids import Role
from cluster.report.accuracy import STEP_ERROR
from cluster.report.comparison import setting
from cluster.workload.windows import Window

Measure = Callable[[Sequence[GridPoint]], list[list[SweepTrial]]]
"""Runs each point's repeats."""


class GpuPlanner:
    """Raises `InputError` if no allowed worker can serve some point at all."""

    def __init__(self, grid: Sequence[GridPoint]) -> None:
        self.questions = [Question(point) for point in grid]
        self.notices = [notice for question in self.questions for notice in question.notices]

    def run(self, measure: Measure) -> None:
        """The order of the points depends only on their results, so a resumed sweep asks for the same."""
        searches = {question: question.search() for question in self.questions}
        answers: dict[Question, Any] = dict.fromkeys(self.questions)
        while True:
            wanted = {}
            for question, answer in answers.items():
                with suppress(StopIteration):
                    wanted[question] = searches[question].send(answer)
            if not wanted:
                return
            asked = [(question, deployment) for question, each in wanted.items() for deployment in each]
            new = [(question, one) for question, one in dict.fromkeys(asked) if one not in question.known]
            results = measure([question.deployed(deployment) for question, deployment in new])
            if any(trial.violations for trials in results for trial in trials):
                return
            for (question, deployment), trials in zip(new, results, strict=True):
                question.known[deployment] = _misses(trials)
            answers = {question: [question.known[one] for one in each] for question, each in wanted.items()}


class Question:
    """How many GPUs one point of the grid needs."""

    def __init__(self, point: GridPoint) -> None:
        choices, slo = point.config.fewest_gpus, point.config.slo
        assert choices and slo and slo.attainment
        self.point, self.attainment, self._choices = point, slo.attainment, choices
        self.error = choices.step_error
        if self.error is None and point.config.cost.gpu:
            self.error = STEP_ERROR
        self.windows: Sequence[Window] = ()  # none, unless the workload is a trace's busiest window
        self.known: dict[Deployment, Misses] = {}
        self.plan: Plan | None = None  # until the search has ended
        self.notices: list[str] = []
        self._ranks = self._ranks_by_role()

    def search(self) -> Search[None]:
        most = self._choices.max_gpus // self.point.config.cost.gpus_per_worker
        yield from GpuSearch(self._ranks, self.attainment, most).run()
        by_misses = sorted(self.known, key=lambda each: self.known[each].any)
        holding = [each for each in by_misses if each.as_asked and self.known[each].within(self.attainment)]
        ranges = RangeSearch(len(self.windows) or 1, self.attainment, most)
        self.plan = yield from ranges.run(holding, self.error)

    def missed_on_some_window(self) -> list[Deployment]:
        return [
            deployment
            for deployment, misses in self.known.items()
            if deployment.window and deployment.step_scale == 1 and not misses.within(self.attainment)
        ]

    def deployed(self, deployment: Deployment) -> GridPoint:
        config = self.point.config
        changes = {"slo.attainment": None, "fewest_gpus": None} | deployment.values()
        changes["cost.step_scale"] = config.cost.step_scale * deployment.step_scale
        values = self.point.values | deployment.values()
        if deployment.prompts_only:
            changes["workload.max_tokens"] = 1
        if deployment.window:
            _, changes["workload.start_s"], changes["workload.duration_s"] = self.windows[deployment.window]
        return GridPoint(values, with_values(config, changes), shown=deployment.as_asked)

    def _ranks_by_role(self) -> dict[Role, list[int]]:
        """Roles that share the model in the same way can have the same ranks."""
        by_kind: dict[Parallelism, list[int]] = {}
        by_role: dict[Role, list[int]] = {"colocated": [], "prefill": [], "decode": []}
        for role in by_role:
            if ("colocated" if role == "colocated" else "split") in self._choices.layouts:
                kind = self.point.config.parallelism(role)._replace(ranks=1)
                by_role[role] = by_kind[kind] = by_kind.get(kind) or self._usable_ranks(kind)
        return by_role

    def _usable_ranks(self, kind: Parallelism) -> list[int]:
        values, cost = self.point.values, self.point.config.cost
        at = f" at {{{setting(values)}}}" if values else ""
        usable: list[int] = []
        refusals = {}
        for ranks in sorted(set(self._choices.ranks)):
            if cost.gpu or ranks == min(self._choices.ranks):
                try:
                    self._check(kind._replace(ranks=ranks), every_window=not usable)  # more ranks hold more
                    usable.append(ranks)
                except InputError as error:
                    refusals[ranks] = str(error).removeprefix("ranks.colocated: ")
            else:
                refusals[ranks] = "without cost.gpu, more ranks make no step quicker"
        if not usable:
            cause = refusals[max(refusals) if cost.gpu else min(refusals)]
            raise InputError(f"fewest_gpus{at}: no worker can serve this: {cause}")
        self.notices += [
            f"{kind.name} workers of {n} rank{'s' * (n > 1)} were left out{at}: {why}"
            for n, why in refusals.items()
        ]
        return usable

    def _check(self, kind: Parallelism, every_window: bool) -> None:
        shared = {
            "cost.expert_parallel": kind.expert_parallel,
            "cost.data_parallel_attention": kind.data_parallel_attention,
        }

        def prepared(window: int) -> Experiment:
            lone = Deployment(colocated=1, ranks=kind.ranks, window=window)
            return prepare(with_values(self.deployed(lone).config, shared))

        self.windows = prepared(0).heavy_windows
        for window in range(1, len(self.windows) if every_window else 0):
            prepared(window)


def _misses(trials: list[SweepTrial]) -> Misses:
    def mean(name: str) -> float:
        return fmean(trial.metrics[name] or 0 for trial in trials)

    overload = mean("duration_s") / (mean("arrival_window_s") or 1)
    return Misses(1 - mean("slo_attainment"), mean("missed_ttft"), mean("missed_tpot"), overload)
