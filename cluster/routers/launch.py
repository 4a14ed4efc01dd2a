"""Runs a config's `router` under test, in a child process that has a network namespace of its own."""

import os
import subprocess
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing import Pipe
from pathlib import Path

from msgspec.structs import replace

from cluster.driver.experiment import Experiment, prepare
from cluster.interrupts import Interrupts
from cluster.protocol.config import Config
from cluster.protocol.errors import InputError
from cluster.protocol.results import CutShort, Progress, RunResult, Violation
from cluster.routers.isolation import in_namespace
from cluster.routers.logs import last_words
from cluster.routers.selection import case_names, check_config, check_installed, check_workload
from cluster.routers.stage import LONGEST_PROMPT_BLOCKS
from cluster.subjects.vllm.installed import OFFLINE

_STOP_S = 60
_ROOM_FOR_OUTPUT = 16


def prepare_router(config: Config) -> Experiment:
    check_config(config)
    experiment = replace(prepare(replace(config, router=None)), config=config)
    check_workload(experiment)
    check_installed()
    # As short as may be, since a router that loses `max_tokens` has a server fill the whole context.
    longest = max(len(item.prompt) + item.max_tokens for item in experiment.items)
    context = max(longest, LONGEST_PROMPT_BLOCKS * config.engine.block_size + _ROOM_FOR_OUTPUT)
    return replace(experiment, layout=replace(experiment.layout, max_context=context))


def run_router(
    experiment: Experiment,
    folder: Path,
    on_progress: Progress | None,
    on_violations: Callable[[Sequence[Violation]], None],
) -> RunResult:
    assert experiment.config.router
    total, result = len(case_names(experiment.config)), RunResult.empty(None)
    (folder / "logs").mkdir()
    log_path, error = folder / "logs" / "suite.log", None
    link, far_end = Pipe()
    command = [sys.executable, "-P", "-m", "cluster.routers.child", str(far_end.fileno())]
    with Interrupts() as interrupts, log_path.open("w") as log:
        with far_end:
            child = subprocess.Popen(
                in_namespace(command) if experiment.config.router.isolate else command,
                env=os.environ | OFFLINE | {"HF_HUB_OFFLINE": "1"},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[far_end.fileno()],
                start_new_session=True,  # Ctrl-C is this process's to handle
            )
        try:
            with link, interrupts.allowed(), suppress(EOFError, ConnectionError):
                link.send((experiment, folder.absolute()))
                while isinstance(news := link.recv(), RunResult):
                    result = news
                    on_violations(result.violations)
                    if on_progress:
                        on_progress(len(result.cases), total)
                error = news
        except KeyboardInterrupt:
            result.stopped = "interrupted"
        finally:
            with suppress(subprocess.TimeoutExpired):
                child.wait(_STOP_S)
            child.kill()
            child.wait()
    if isinstance(error, InputError):
        raise error
    if not result.stopped and len(result.cases) < total:
        result.stopped = str(error or f"the suite's process ended early. {last_words(log_path)}")
        raise CutShort(result)
    return _with_remarks(experiment.config, result)


def _with_remarks(config: Config, result: RunResult) -> RunResult:
    assert config.router
    result.warnings += [f"{case.name} did not run: {case.not_run}" for case in result.cases if case.not_run]
    seen = {finding for case in result.cases for finding in case.known}
    idle = sum(case.ok is None for case in result.cases)
    if not (result.stopped or result.violations) and 2 * idle >= len(result.cases):
        result.stopped = f"{idle} of the {len(result.cases)} cases did not run"
    if not result.stopped:
        result.notices += [
            f"router.known: no case showed {each}" for each in config.router.known if each not in seen
        ]
    return result
