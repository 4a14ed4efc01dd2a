"""Imports vLLM for the simulator, with every stand-in in its place."""

import atexit
import os
import sys
from functools import cache
from importlib.util import find_spec

from cluster.protocol.errors import RunError
from cluster.subjects.hosted.blame import as_run_error
from cluster.subjects.hosted.importing import importing_for_good
from cluster.subjects.vllm.installed import import_vllm


@cache
@importing_for_good()
def import_for_simulator(allow_untested: bool) -> str:
    """Returns vLLM's version."""
    if find_spec("vllm") and find_spec("zmq"):
        from cluster.standins.install import install_standins

        install_standins()
    version = import_vllm(allow_untested)
    try:
        from cluster.subjects.vllm import node  # noqa: F401 (so that what vLLM lacks shows now)
        from cluster.subjects.vllm.model.edges import install_device, install_torch_operations
        from cluster.subjects.vllm.model.fast_kernels import install_fast_kernels
    except (ImportError, AttributeError, TypeError) as error:
        raise RunError(f"kvrig's adapter does not fit vllm {version}: {error}") from error
    with as_run_error():
        install_device()
        install_torch_operations()
        install_fast_kernels()
    atexit.register(_hide_tritons_leak_report)
    return version


def _hide_tritons_leak_report() -> None:
    """As the process ends, Triton's native code lists the frozen objects as leaks. To unfreeze and collect
    them would take two seconds. What Python itself has to say still shows."""
    sys.stderr = open(os.dup(2), "w", buffering=1)  # noqa: SIM115
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
