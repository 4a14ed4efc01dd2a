"""Times a config's model on its own live workers, and writes the profile that fits."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from cluster.config.profiles import PROFILE_FILE
from cluster.driver.experiment import Experiment
from cluster.driver.session import Session
from cluster.experiments.calibrate import workloads
from cluster.experiments.calibrate.fit import Errors, fit_steps, profile_text, rounded
from cluster.experiments.calibrate.timings import latency_ms, link_gbps, timed_steps
from cluster.interrupts import Interrupts
from cluster.protocol.results import Progress, RunResult
from cluster.report.folder import write_file
from cluster.runtime.live.runtime import drive
from cluster.runtime.live.session_loop import SessionLoop
from cluster.runtime.observer import Observer

_POOR_FIT = 0.15


class Calibration:
    def __init__(self, experiment: Experiment) -> None:
        self._experiment = experiment
        self._probes = [make(experiment) for make in (workloads.alone, workloads.together, workloads.steady)]

    def run(self, folder: Path, address: str | None, on_progress: Progress | None) -> RunResult:
        """Writes the profile into `folder`, unless a probe is stopped or violates a check."""
        results = []
        for probe in self._probes:
            loop = SessionLoop(Session(probe.config, probe.layout, probe.items), Observer(on_progress))
            with Interrupts() as interrupts:  # not `run_live`, whose reference pass times nothing
                last = drive(probe, loop, address, interrupts)
            results.append(last)
            if last.violations or last.stopped:
                break
        else:
            last.notices += self._write_profile(folder / PROFILE_FILE, results)
        # What the probes did is not of the config's workload.
        return replace(last, records=[], spans=[], counters=Counter())

    def _write_profile(self, path: Path, results: Sequence[RunResult]) -> list[str]:
        """Returns what to tell the user."""
        config, layout = self._experiment.config, self._experiment.layout
        timed = [step for result in results for step in timed_steps(result.spans)]
        alone = results[0]
        link = {"latency_ms": latency_ms(alone), "link_gbps": link_gbps(alone.spans, layout.page_bytes)}
        measured = {key: rounded(value) for key, value in link.items() if value}
        cost = replace(fit_steps(timed, layout.page_bytes // layout.block_size), **measured)
        errors = Errors.of(cost, timed)
        workers = ", ".join(f"{worker.name} on {worker.device}" for worker in alone.workers)
        about = (
            f"Fitted by `kvrig calibrate` to {config.model} in {config.dtype}, with checks "
            f"{'on' if config.checks else 'off'} and {workers}: {errors}."
        )
        write_file(path, profile_text(cost, about, list(measured)))
        doubt = ", which is poor: was the machine busy?" if errors.median > _POOR_FIT else ""
        return [
            f"{errors}{doubt}",
            f"simulate these workers with --set runtime=sim --set cost.profile={path}",
        ]
