"""kvrig from Python. `docs/public.md` shows these names in use."""

import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from msgspec.structs import replace

from cluster.config.file import load_config
from cluster.driver.experiment import Experiment, prepare, prepare_model
from cluster.experiments.sweep.runner import run_sweep
from cluster.findings.severity import SEVERITIES, severity_of
from cluster.parts import catalogue
from cluster.protocol.config import Config, Search
from cluster.protocol.errors import InputError, RunError, cause_in_words
from cluster.protocol.known_failure import Severity
from cluster.protocol.results import CutShort, Finding, Hunt, Progress, RunResult
from cluster.protocol.workload import Synthetic, Workload
from cluster.report.findings import save_findings, write_hunt
from cluster.report.folder import new_run_folder, save_violations, write_report, write_run
from cluster.report.summary import Summary, exit_status
from cluster.runtime.launch import launch
from cluster.runtime.processes import usable_cores
from cluster.search.export import export_finding
from cluster.search.gate.hunt import gate_for
from cluster.search.hunt import hunt as search
from cluster.search.known import read_known
from cluster.search.logs import record_logs
from cluster.search.replay import Replayer
from cluster.search.spread.hunt import SpreadSearch
from cluster.search.trial import with_inline_requests

__all__ = [
    "InputError",
    "Outcome",
    "RunError",
    "bugs",
    "calibrate",
    "export",
    "hunt",
    "report",
    "run",
    "serve",
    "sweep",
]

_DEFAULT_SCENARIOS = 2000
_DEFAULT_GATE_S = 100


@dataclass(frozen=True)
class Outcome:
    folder: Path
    summary: Summary  # the contents of the folder's `summary.json`

    @property
    def ok(self) -> bool:
        return self.exit_status == 0

    @property
    def exit_status(self) -> int:
        """What the command would exit with."""
        return exit_status(self.summary)


def run(
    config: str | Path,
    overrides: Sequence[str] = (),
    *,
    out: str | Path | None = None,
    address: str | None = None,
    on_progress: Progress | None = None,
    on_verdict: Callable[[Summary], None] | None = None,
) -> Outcome:
    """`kvrig run`. A violation or a Ctrl-C is an outcome; `InputError` and `RunError` are raised."""
    loaded = load_config(config, overrides)
    if loaded.router:
        return _run_router(loaded, config, out, address, on_progress, on_verdict)
    experiment = prepare(loaded)
    if address and experiment.config.runtime == "sim":
        raise InputError("--address names a Ray cluster, but the config has `runtime: sim`")
    if experiment.config.sweep or experiment.config.repeats > 1:
        unswept = "this was one run: `sweep` and `repeats` are for kvrig sweep"
        experiment = replace(experiment, notices=(*experiment.notices, unswept))

    def work(folder: Path) -> RunResult:
        return launch(experiment, address, on_progress, partial(save_violations, folder), folder / "files")

    return _recorded(experiment, config, out, work, on_verdict)


def _run_router(
    loaded: Config,
    config: str | Path,
    out: str | Path | None,
    address: str | None,
    on_progress: Progress | None,
    on_verdict: Callable[[Summary], None] | None,
) -> Outcome:
    if address:
        raise InputError("--address: a router and its servers run on this machine's loopback")
    if not find_spec("aiohttp"):
        raise InputError("router: needs aiohttp, which comes with vLLM; see docs/routers.md")
    from cluster.routers.launch import prepare_router, run_router

    experiment = prepare_router(loaded)

    def work(folder: Path) -> RunResult:
        return run_router(experiment, folder, on_progress, partial(save_violations, folder))

    return _recorded(experiment, config, out, work, on_verdict)


def serve(
    config: str | Path,
    overrides: Sequence[str] = (),
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    api_key: str | None = None,
    max_requests: int = 1024,
    out: str | Path | None = None,
    address: str | None = None,
    on_status: Callable[[str], None] = print,
) -> Outcome:
    """`kvrig serve`. Call it on the main thread: it returns after SIGINT, SIGTERM or a violation."""
    from cluster.serve.server import Server  # imports Ray, which the simulator does without

    experiment = prepare_model(load_config(config, overrides))
    if experiment.config.workload != Workload(synthetic=Synthetic()):
        unused = "the config's workload was not used: the clients were the workload"
        experiment = replace(experiment, notices=(*experiment.notices, unused))
    if experiment.config.runtime == "sim":
        raise InputError("the simulator has no real time or text to serve; add --set runtime=ray")
    if api_key is not None and not re.fullmatch("[!-~]+", api_key):
        raise InputError("--api-key must be printable ASCII with no spaces, and not empty")
    with closing(Server(experiment, host, port, api_key, max_requests, on_status)) as server:
        return _recorded(experiment, config, out, lambda _: server.run(address))


def calibrate(
    config: str | Path,
    overrides: Sequence[str] = (),
    *,
    out: str | Path | None = None,
    address: str | None = None,
    on_progress: Progress | None = None,
) -> Outcome:
    """`kvrig calibrate`. If the outcome is `ok`, its folder holds `profile.yaml`."""
    from cluster.experiments.calibrate.this_machine import (
        Calibration,  # imports Ray, which the simulator does without
    )

    loaded = load_config(config, [*overrides, "cost=null"])  # it may name the profile that is yet to be made
    healthy = replace(loaded, runtime="ray", subject="builtin", faults=(), bugs=())
    experiment = prepare_model(healthy)
    calibration = Calibration(experiment)
    return _recorded(experiment, config, out, lambda folder: calibration.run(folder, address, on_progress))


def _recorded(
    experiment: Experiment,
    config: str | Path,
    out: str | Path | None,
    work: Callable[[Path], RunResult],
    on_verdict: Callable[[Summary], None] | None = None,
) -> Outcome:
    """Do the work, and write its run folder however it ends."""
    folder = new_run_folder(None if out is None else Path(out), str(config))
    started = time.monotonic()
    try:
        result = work(folder)
    except (Exception, KeyboardInterrupt) as error:
        cause = cause_in_words(error) if isinstance(error, Exception) else "interrupted"
        so_far = error.result if isinstance(error, CutShort) else RunResult.empty(cause)
        if so_far.violations:  # they stand, whatever went wrong afterwards
            result = so_far
        else:
            write_run(folder, experiment, so_far, time.monotonic() - started)
            raise
    return Outcome(folder, write_run(folder, experiment, result, time.monotonic() - started, on_verdict))


def hunt(
    config: str | Path,
    overrides: Sequence[str] = (),
    *,
    out: str | Path | None = None,
    scenarios: int | None = None,
    seconds: float | None = None,
    jobs: int | None = None,
    keep_going: bool = False,
    known: str | Path | None = None,
    severity: Severity = "slow",
    base: str | Path | None = None,
    address: str | None = None,
    on_progress: Progress | None = None,
    on_status: Callable[[str], None] | None = None,
) -> Outcome:
    """`kvrig hunt`. `jobs=0` uses every core. With several, a script needs the usual `__main__` guard."""
    if address and base is not None:
        raise InputError("--base compares two trees on one machine, so it cannot be used with --address")
    if severity not in SEVERITIES:
        raise InputError(f"--severity: {severity!r} is not one of {', '.join(SEVERITIES)}")
    most_on_cluster, jobs = jobs, 1 if jobs is None else jobs
    loaded = replace(load_config(config, overrides), runtime="sim", checks=True)
    with (
        closing(Replayer(loaded)) as replayer,
        nullcontext() if base is None else gate_for(base, loaded, jobs or usable_cores()) as gate,
    ):
        experiment = prepare(loaded)
        known_ids, warnings = (
            (frozenset[str](), []) if known is None else read_known(Path(known), experiment.config)
        )
        hunted = with_inline_requests(experiment)
        folder = new_run_folder(None if out is None else Path(out), str(config))
        started = time.monotonic()
        announced = set()

        def on_finding(so_far: Hunt, finding: Finding) -> None:
            if on_status and finding.number not in announced:
                announced.add(finding.number)
                name = f"{finding.id} ({severity_of(finding.violation)})"
                on_status(f"Found {name} in scenario {finding.number}: {finding.violation.message}")
            save_findings(folder, experiment, so_far, time.monotonic() - started)
            if hunted.subject != "builtin" and not gate:  # the gate has a fresh process of its own
                with suppress(OSError):  # `replay` tries again, and says so
                    replayer.start()

        if not (scenarios or seconds):
            scenarios, seconds = (None, _DEFAULT_GATE_S) if gate else (_DEFAULT_SCENARIOS, None)
        with _spread(address, hunted, most_on_cluster, experiment, folder) as spread:
            how = gate or spread
            found = search(
                hunted,
                scenarios,
                seconds,
                jobs,
                keep_going,
                on_progress,
                known_ids,
                on_finding,
                how,
                severity,
            )
        found.warnings += warnings
        replayer.replay(found)
    record_logs(found)
    return Outcome(folder, write_hunt(folder, experiment, found, time.monotonic() - started))


@contextmanager
def _spread(
    address: str | None, hunted: Config, cores: int | None, experiment: Experiment, folder: Path
) -> Iterator[SpreadSearch | None]:
    if not address:
        yield None
        return
    from cluster.spread import search_on  # imports Ray, which the simulator does without

    with ExitStack() as stack:
        try:
            spread = stack.enter_context(search_on(address, hunted, cores))
        except (Exception, KeyboardInterrupt) as error:
            cause = cause_in_words(error) if isinstance(error, Exception) else "interrupted"
            write_run(folder, experiment, RunResult.empty(cause), 0)
            raise
        yield spread


def export(
    repro: str | Path,
    overrides: Sequence[str] = (),
    *,
    out: str | Path,
    on_status: Callable[[str], None] = lambda text: None,
) -> Path:
    """`kvrig export`. Returns the test's path; `report.md` is beside it."""
    config = replace(load_config(repro, overrides), runtime="sim", checks=True, search=Search(vary=()))
    return export_finding(with_inline_requests(prepare(config)), Path(out), on_status)


def bugs() -> list[dict[str, str]]:
    """`kvrig bugs --json`. Each `config` is the name of a shipped config, which has the bug switched on."""
    return [
        {"name": name, "check": bug.check, "config": name, "source": bug.source, "mistake": bug.__doc__ or ""}
        for name, bug in catalogue().items()
    ]


def sweep(
    config: str | Path,
    overrides: Sequence[str] = (),
    *,
    out: str | Path | None = None,
    address: str | None = None,
    jobs: int = 1,
    on_progress: Progress | None = None,
) -> Outcome:
    """`kvrig sweep`. With several `jobs`, a script needs the usual `if __name__ == "__main__":` guard."""
    folder = None if out is None else Path(out)
    return Outcome(
        *run_sweep(load_config(config, overrides), str(config), folder, jobs, address, on_progress)
    )


def report(folder: str | Path) -> Path:
    """`kvrig report`. Returns the page's path."""
    try:
        return write_report(Path(folder))
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise InputError(f"{folder}: its files are not as kvrig wrote them ({error!r})") from None
