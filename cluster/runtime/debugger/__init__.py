"""`kvrig run --pdb`: replays a simulated run, and stops in the debugger at its first violation."""

from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from cluster.driver.experiment import Experiment, prepare
from cluster.protocol.config import Config
from cluster.protocol.errors import InputError, RunError


def debuggable(config: Config) -> Experiment:
    if config.runtime != "sim":
        raise InputError("--pdb replays the run, which only the simulator can do; add --set runtime=sim")
    return prepare(replace(config, on_violation="stop"))


def debug(experiment: Experiment, keep_files_in: Path) -> None:
    """The verdict is already given, so nothing that happens here changes it."""
    from cluster.runtime.debugger.replay import stop_at_violation  # so that other runs do not import pdb

    with suppress(KeyboardInterrupt):
        try:
            stop_at_violation(experiment, keep_files_in)
        except (InputError, RunError) as error:
            print(f"--pdb: {error}")
