"""Fits the efficiencies of `cost.gpu` to measured runs."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from cluster.experiments.calibrate.closed_loop import ClosedLoops
from cluster.experiments.calibrate.fit import Array
from cluster.experiments.calibrate.measured_runs import MeasuredRun
from cluster.runtime.sim.roofline import Efficiencies

_ROUNDS = 40
_OUTLIER = 0.15
_SHARES = 6  # the first of the efficiencies, none of which can pass 1
_TTFT_WEIGHT = 0.1  # it depends on settings that the table does not give, so it counts for little
# A fit starts here, and stays near wherever its data says nothing. These are round guesses, not a fit.
_START = Efficiencies(0.8, 0.8, 0.8, 0.6, 0.4, 0.5, 20, 10, 2, 30, 30, 5, 20, 20)
_PULL = 0.5


def fit(runs: Sequence[MeasuredRun]) -> Efficiencies:
    """Gauss-Newton on logarithms. A run counts for less if it is far off, or its model has many."""
    loops = ClosedLoops(runs)
    outputs = np.array([run.lengths[1] for run in runs])

    def figures(ttft_ms: Array, tpot_ms: Array) -> Array:
        """Engines divide a request's time between TTFT and TPOT in their own ways, but agree on the sum."""
        return np.asarray(np.log(np.concatenate([ttft_ms, tpot_ms, ttft_ms + outputs * tpot_ms])))

    measured = figures(*np.array([(run.ttft_ms, run.tpot_ms) for run in runs]).T)
    counts = Counter(run.model for run in runs)
    shares = np.array([(len(runs) / len(counts) / counts[run.model]) ** 0.5 for run in runs])
    importance = np.concatenate([_TTFT_WEIGHT * shares, shares, shares])

    def errors(logs: Array) -> Array:
        return figures(*loops.latencies(Efficiencies(*np.exp(logs)))) - measured

    start = logs = np.log(_START)
    unit = np.eye(len(logs))
    for _ in range(_ROUNDS):
        now = errors(logs)
        slopes = np.stack([(errors(logs + 1e-4 * axis) - now) / 1e-4 for axis in unit], axis=1)
        weights = np.sqrt(importance / (1 + (now / _OUTLIER) ** 2))
        terms = np.vstack([slopes * weights[:, None], _PULL * unit])
        target = np.concatenate([-now * weights, _PULL * (start - logs)])
        logs = logs + np.linalg.lstsq(terms, target, rcond=None)[0] / 2
        logs[:_SHARES] = np.minimum(logs[:_SHARES], 0)
    return Efficiencies(*(float(f"{value:.3g}") for value in np.exp(logs)))
