"""The latencies at which the simulator settles in a closed loop of equal requests, without running it.

A fit needs them thousands of times over. Every number here is an array, with an entry for each run.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from cluster.driver.sizing import gpu_blocks
from cluster.experiments.calibrate.fit import Array
from cluster.experiments.calibrate.measured_runs import MeasuredRun
from cluster.protocol.ids import Role
from cluster.runtime.sim.roofline import Efficiencies, Roofline, Step, roofline_of

_PLANNED_AHEAD = 2  # steps that are already planned when a client sends its next request
_SETTLING_ROUNDS = 8


class Latencies(NamedTuple):
    ttft_ms: Array
    tpot_ms: Array


def _roofline(run: MeasuredRun, role: Role) -> Roofline:
    shape, gpu = run.layout.shape, run.config.cost.data_sheet
    assert shape and gpu
    return roofline_of(shape, gpu, run.config.parallelism(role))


class _Side:
    """Each run's workers of one role. `seats` is how many requests one of them can run at once."""

    def __init__(self, runs: Sequence[MeasuredRun], role: Role) -> None:
        def each(figure: Callable[[MeasuredRun], Any]) -> Array:
            return np.array([figure(run) for run in runs]).T.copy()

        self._roofline = Roofline(*each(lambda run: _roofline(run, role)))
        self.prompt, self.output = each(lambda run: run.lengths)
        self.workers = each(lambda run: getattr(run.config.workers, role))
        self.replicas = each(lambda run: run.config.parallelism(role).replicas)
        self.budget = each(lambda run: run.config.engine.max_batched_tokens)
        blocks = each(lambda run: gpu_blocks(run.config, run.layout, role))
        blocks_each = (self.prompt + self.output / 2) / each(lambda run: run.layout.block_size) + 1
        self.seats = np.minimum(
            blocks / blocks_each, self.replicas * each(lambda run: run.config.engine.max_seqs)
        )

    def step_ms(self, reached: Efficiencies, decoding: Any, prompts: Any = 0) -> Array:
        """`prompts` may be a share of one, for a chunk."""
        replicas, prompt = self.replicas, self.prompt
        own_decoding = np.maximum(decoding / replicas, np.minimum(decoding, 1))
        own_prompts = np.maximum(prompts / replicas, np.minimum(prompts, np.minimum(1, self.budget / prompt)))
        step = Step(
            all_tokens=decoding + prompts * prompt,
            tokens=own_decoding + own_prompts * prompt,
            sequences=own_decoding + own_prompts,
            context=own_decoding * (prompt + self.output / 2),
            squares=own_prompts * prompt**2,
        )
        return np.asarray(self._roofline.step_ms(step, reached))

    @property
    def prompts_per_step(self) -> Array:
        return np.asarray(self.replicas * self.budget / self.prompt)


class ClosedLoops:
    def __init__(self, runs: Sequence[MeasuredRun]) -> None:
        self._split = np.array([run.disaggregated for run in runs])
        self._clients = np.array([run.clients for run in runs])
        colocated, split = ([run for run in runs if run.disaggregated == kind] for kind in (False, True))
        self._worker = _Side(colocated, "colocated")
        self._prefill, self._decode = _Side(split, "prefill"), _Side(split, "decode")

    def latencies(self, reached: Efficiencies) -> Latencies:
        both = np.empty((2, len(self._split)))
        both[:, ~self._split] = self._colocated(self._clients[~self._split], reached)
        both[:, self._split] = self._disaggregated(self._clients[self._split], reached)
        return Latencies(*both)

    def _colocated(self, clients: Array, reached: Efficiencies) -> Latencies:
        """The clients move as a wave: a run of steps that are full of prompts, and then decoding alone."""
        side = self._worker
        running = np.minimum(clients, side.seats)
        prompts = np.minimum(running, side.prompts_per_step)
        own_steps = np.maximum(1, 1 / prompts)
        waited = np.minimum(running / prompts, _PLANNED_AHEAD + own_steps)
        mixed = np.minimum(running / prompts - waited, side.output)
        decoding = np.minimum(running, prompts * side.output)
        mixed_ms = side.step_ms(reached, np.minimum(decoding, running - prompts), prompts)
        decode_ms = side.step_ms(reached, decoding)
        tpot = decode_ms + mixed / side.output * (mixed_ms - decode_ms)
        queued = np.maximum(0, clients / decoding - 1) * side.output * tpot
        return Latencies(waited * mixed_ms + queued, tpot)

    def _disaggregated(self, clients: Array, reached: Efficiencies) -> Latencies:
        """Decoding holds every client that the prefill workers keep up with, by Little's law."""
        prefill, decode = self._prefill, self._decode
        prompts = np.minimum(np.maximum(1, clients / prefill.workers), prefill.prompts_per_step)
        prefill_ms = prefill.step_ms(reached, 0, prompts)
        prefills_per_ms = prefill.workers * prompts / prefill_ms
        first_ms = prefill_ms * np.maximum(1, 1 / prompts)
        handed_over = clients
        for _ in range(_SETTLING_ROUNDS):
            each = np.maximum(1, handed_over / decode.workers)
            tpot = decode.step_ms(reached, np.minimum(each, decode.seats)) * np.maximum(
                1, each / decode.seats
            )
            decode_ms = tpot * decode.output
            per_ms = np.minimum(prefills_per_ms, clients / (decode_ms + first_ms))
            handed_over = per_ms * decode_ms
        return Latencies(clients / per_ms - decode_ms, tpot)
