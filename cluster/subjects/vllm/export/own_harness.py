"""Runs the harness that `vllm.harness` named. It is imported as its connector is, and needs no kvrig."""

import pkgutil
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from cluster.standins.folder import with_folder
from cluster.standins.patching import provide
from cluster.standins.world import Process
from cluster.subjects.vllm.harness import Harness, Settings, SimulatedWorker


def run_harness(process: Process, harness: str, settings: Settings, **worker: Any) -> None:
    """The test has the settings and the variables as it left them, so those that it edits now are dropped."""
    if find_spec("cluster"):  # its connector may take more from kvrig
        import_module("cluster.subjects.vllm")
    provide(
        "cluster.subjects.vllm.harness", Harness=Harness, Settings=Settings, SimulatedWorker=SimulatedWorker
    )
    edited = with_folder(settings, process.world)
    pkgutil.resolve_name(harness)().simulate(edited, SimulatedWorker(process, **worker))
