"""Prints how well `cost.gpu` predicts each model's measured runs, from a fit that did not see that model."""

import argparse
import random
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from itertools import combinations
from pathlib import Path

import numpy as np

from cluster.driver.experiment import prepare
from cluster.experiments.calibrate.closed_loop import ClosedLoops
from cluster.experiments.calibrate.efficiencies import fit
from cluster.experiments.calibrate.fit import Array
from cluster.experiments.calibrate.measured_runs import MeasuredRun, measured_runs
from cluster.report.metrics import run_metrics
from cluster.runtime.sim.cost import CostModel
from cluster.runtime.sim.roofline import Efficiencies
from cluster.runtime.sim.runtime import simulate

_CLEAR_CHANGE = 1.1  # two measurements of one set-up can differ by nearly this much

Fits = Mapping[str, Efficiencies]
"""By the model that each did not see."""


def fits_without_each_model(runs: Sequence[MeasuredRun]) -> Fits:
    models = sorted({run.model for run in runs})
    return {model: fit([run for run in runs if run.model != model]) for model in models}


def settled(runs: Sequence[MeasuredRun], fits: Fits) -> Array:
    """Each run's TTFT and TPOT, in closed form."""
    loops = ClosedLoops(runs)
    by_model = {model: np.transpose(loops.latencies(reached)) for model, reached in fits.items()}
    return np.array([by_model[run.model][index] for index, run in enumerate(runs)])


def simulated(run: MeasuredRun, reached: Efficiencies) -> tuple[float, float]:
    """The median TTFT and TPOT that `kvrig run` reports, with these efficiencies for the shipped ones."""
    config, ready = run.config, prepare(run.config)
    result = simulate(config, ready.layout, ready.items, cost=CostModel(config, ready.layout, reached))
    if result.stopped:
        raise KeyboardInterrupt
    metrics = run_metrics(result.records, slo=None, gpus=config.gpus)
    return metrics["ttft_ms"]["p50"], metrics["tpot_ms"]["p50"]


def errors(runs: Sequence[MeasuredRun], predicted: Array) -> Array:
    """Of TTFT and TPOT, as signed shares of the measured."""
    return np.asarray(predicted / [(run.ttft_ms, run.tpot_ms) for run in runs] - 1)


def grouped(runs: Sequence[MeasuredRun], key: Callable[[MeasuredRun], Hashable]) -> dict[Hashable, list[int]]:
    groups = defaultdict(list)
    for index, run in enumerate(runs):
        groups[key(run)].append(index)
    return groups


def directions(runs: Sequence[MeasuredRun], predicted: Array) -> list[bool]:
    """For two colocated runs that differ only in ranks, and clearly in TPOT: whether the same is quicker."""

    def setup(run: MeasuredRun) -> Hashable:
        return run.model, run.engine, run.config.cost, run.lengths, run.clients, run.disaggregated

    return [
        bool((predicted[a, 1] < predicted[b, 1]) == (runs[a].tpot_ms < runs[b].tpot_ms))
        for alike in grouped(runs, setup).values()
        for a, b in combinations(alike, 2)
        if runs[a].ranks != runs[b].ranks
        and not runs[a].disaggregated
        and abs(np.log(runs[a].tpot_ms / runs[b].tpot_ms)) > np.log(_CLEAR_CHANGE)
    ]


def _print_errors(runs: Sequence[MeasuredRun], predicted: Array) -> None:
    signed = errors(runs, predicted)
    keys: list[Callable[[MeasuredRun], str]] = [
        lambda run: "all",
        lambda run: "disaggregated" if run.disaggregated else "colocated",
        lambda run: f"{run.ranks:2} ranks",
        lambda run: run.model,
        lambda run: f"{run.model}, {run.engine.split()[0]}, {run.config.cost.gpu}",
    ]
    print(f"{'':34} runs  TPOT: median  p90  bias  TTFT: median  p90  bias")
    for key in keys:
        for name, members in sorted(grouped(runs, key).items(), key=str):
            figures = (
                f"{np.median(abs(own)):13.1%} {np.percentile(abs(own), 90):4.0%} {np.median(own):+5.0%}"
                for own in signed[members].T[::-1]
            )
            print(f"{name:34} {len(members):4}", *figures)


def _sample(runs: Sequence[MeasuredRun], each: int, most_tokens: float) -> list[int]:
    """At most so many of each layout and number of ranks."""
    chosen, rng = [], random.Random(0)
    for members in grouped(runs, lambda run: (run.disaggregated, run.ranks)).values():
        small = [index for index in members if runs[index].clients * runs[index].lengths[1] <= most_tokens]
        chosen += rng.sample(small, min(each, len(small)))
    return chosen


def _main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds profiles/ and models/")
    parser.add_argument("--simulate", type=int, default=0, help="runs of each layout and number of ranks")
    parser.add_argument(
        "--most-tokens", type=float, default=1 << 20, help="a simulated run's clients x output"
    )
    options = parser.parse_args()
    runs, left_out = measured_runs(options.folder)
    for reason, count in left_out.items():
        print(f"left out {count:,} rows that {reason}")
    print(fit(runs))
    fits = fits_without_each_model(runs)
    predicted = settled(runs, fits)
    print("\nHeld out, in closed form")
    _print_errors(runs, predicted)
    agreed = directions(runs, predicted)
    print(f"more ranks change TPOT in the measured direction in {sum(agreed):,} of {len(agreed):,} pairs")
    if chosen := _sample(runs, options.simulate, options.most_tokens):
        sample = [runs[index] for index in chosen]
        found = np.array([simulated(run, fits[run.model]) for run in sample])
        print("\nHeld out, in the simulator")
        _print_errors(sample, found)
        apart = np.percentile(abs(predicted[chosen] / found - 1), (50, 90), axis=0)
        for name, (median, p90) in zip(("TTFT", "TPOT"), apart.T, strict=True):
            print(f"the closed form's {name} is {median:.1%} from the simulator's, and {p90:.1%} at the p90")


if __name__ == "__main__":
    _main()
