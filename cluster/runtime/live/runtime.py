"""Runs an experiment on Ray from start to finish, and keeps what there is if it stops early."""

from contextlib import ExitStack, closing
from importlib.util import find_spec

from msgspec.structs import replace

from cluster.driver.experiment import Experiment
from cluster.driver.session import Session
from cluster.interrupts import Interrupts
from cluster.model.describe import fetch_weights
from cluster.protocol.errors import InputError, RunError, cause_in_words
from cluster.protocol.results import RunResult
from cluster.runtime.fatal import crash_of_code_under_test
from cluster.runtime.live.connection import job_address, joined_ray
from cluster.runtime.live.embedded import embedded_ray, this_machine
from cluster.runtime.live.fleet import Fleet
from cluster.runtime.live.placement import PlacementPlanner
from cluster.runtime.live.reservations import Reservations
from cluster.runtime.live.session_loop import SessionLoop
from cluster.runtime.live.shipping import Manifest, code_paths
from cluster.runtime.live.verdict import check_against_reference
from cluster.runtime.observer import Observer
from cluster.subjects.registry import subject_for


def run_live(
    experiment: Experiment, address: str | None = None, observer: Observer | None = None
) -> RunResult:
    """Run the workload, then check its output against the plain model.

    Raises `RunError` if the workers cannot start. Later trouble, and Ctrl-C, show in `stopped`.
    """
    try:
        session = Session(experiment.config, experiment.layout, experiment.items)
    except (Exception, SystemExit) as error:
        if crash := crash_of_code_under_test(experiment.config, error):
            return replace(RunResult.empty("violation"), violations=[crash])
        raise
    with Interrupts() as interrupts:
        result = drive(experiment, SessionLoop(session, observer), address, interrupts)
        check_outputs(experiment, result, interrupts, observer)
    return result


def check_outputs(
    experiment: Experiment, result: RunResult, interrupts: Interrupts, observer: Observer | None = None
) -> None:
    """Add what the reference pass finds to the result."""
    if experiment.config.checks and result.stopped not in ("interrupted", "violation"):
        try:
            with interrupts.allowed():
                for violation in check_against_reference(experiment, result.records):
                    result.violations.append(violation)
                    if observer:
                        observer.violations(result.violations)
            result.wrong = {
                v.request for v in result.violations if v.check == "output" and v.request is not None
            }
        except KeyboardInterrupt:
            result.stopped = "interrupted"
        except Exception as error:
            result.stopped = f"the reference pass failed: {cause_in_words(error)}"


def drive(
    experiment: Experiment, loop: SessionLoop, address: str | None, interrupts: Interrupts
) -> RunResult:
    """Bring up Ray and the workers, run the driver until its session is done, and take all down again."""
    config, info = experiment.config, experiment.info
    planner = PlacementPlanner(config, experiment.layout)
    address = address or job_address()
    subject = subject_for(config)
    if address and not subject.contract(config).uses_kvrigs_transports:
        raise InputError(
            f"--address: {config.subject}'s workers talk over loopback, so they need one machine"
        )
    fleet, notices, stopped, crash = None, list[str](), None, None
    with ExitStack() as stack:
        try:
            with interrupts.allowed():
                machine = None if address else this_machine()
                if machine:
                    # Refuse now, and not after a download and Ray's start.
                    _, notices = planner.plan([machine])
                    if (
                        config.transfer.transport == "nixl"
                        and config.workers.prefill
                        and not find_spec("nixl")
                    ):
                        raise RunError("transfer.transport: nixl is not installed; run: pip install nixl")
                fetch_weights(info)
                manifest = Manifest.of(info) if info.has_weights else None
                config = stack.enter_context(subject.servers(config, experiment.layout))
            if machine:
                stack.enter_context(embedded_ray(machine.gpus, interruptible=interrupts.allowed))
            elif address:
                with interrupts.allowed():
                    stack.enter_context(joined_ray(address, code_paths(config)))
            reservations = stack.enter_context(closing(Reservations(planner)))
            notices = notices or reservations.notices
            fleet = stack.enter_context(
                closing(Fleet(config, info, manifest, reservations, loop.mailbox.post))
            )
            loop.run(fleet, interrupts)
        except KeyboardInterrupt:
            stopped = "interrupted"
        except (Exception, SystemExit) as error:
            if not loop.started:
                raise
            crash = crash_of_code_under_test(config, error)
            stopped = "violation" if crash else cause_in_words(error)
    result = loop.session.result(stopped)
    result.violations += [crash] if crash else []
    result.notices += notices
    if fleet:
        result.workers = [fleet.workers[name] for name in config.workers.roles() if name in fleet.workers]
        result.transports = fleet.transports
        result.notices += fleet.notices
    if stopped and stopped not in ("interrupted", "violation"):
        _fail_the_rest(result, stopped)
    return result


def _fail_the_rest(result: RunResult, cause: str) -> None:
    for record in result.records:
        if record.status is None:
            record.status, record.reason = "failed", cause
