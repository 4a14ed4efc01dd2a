"""Imports the installed vLLM, offline and without a GPU."""

import importlib
import importlib.util
import os
from functools import cache
from importlib import metadata
from typing import Any

from cluster.protocol.errors import InputError, RunError
from cluster.subjects.hosted.engine_log import count_log_of

TESTED = ("0.31", "0.33", "0.34", "0.35", "0.36")

OFFLINE = {
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "CUDA_VISIBLE_DEVICES": "",  # so that vLLM keeps Triton, though there is no GPU
    "TRITON_INTERPRET": "1",
}


@cache
def import_vllm(allow_untested: bool) -> str:
    """Returns its version."""
    if importlib.util.find_spec("vllm") is None:
        raise InputError(
            "subject: vLLM is not installed in this environment; install kvrig into your vLLM environment, "
            "or make a CPU-only one with `.ci/vllm-env` in kvrig's checkout (see docs/vllm.md)"
        )
    os.environ.update(OFFLINE)
    # NIXL moves a Mamba layer's state only in this layout, and vLLM keeps the first value that it reads.
    os.environ.setdefault("VLLM_SSM_CONV_STATE_LAYOUT", "DS")
    if "VLLM_LOGGING_LEVEL" not in os.environ:  # it would print every injected fault as an error
        os.environ["VLLM_CONFIGURE_LOGGING"] = "0"
        count_log_of("vllm")
    os.environ.setdefault("TORCH_LOGS", "-torch._library.triton")  # it warns that there is no Triton
    version: str = _imported("vllm").__version__
    if ".".join(version.split(".")[:2]) not in TESTED and not allow_untested:
        raise InputError(
            f"subject: kvrig is tested with vLLM {', '.join(TESTED)}, but this "
            f"is {version}; add `--set vllm.allow_untested=true` to try it anyway"
        )
    _imported("vllm.v1.worker.cpu.shm")  # its own patches for a CPU, which must come first
    if not importlib.util.find_spec("triton"):
        raise InputError("subject: vLLM's worker needs `pip install triton`")
    return version


def release_of(version: str) -> int:
    """35 for 0.35.0."""
    return int(version.split(".")[1])


@cache
def installed_release() -> int:
    """Without importing vLLM. 0 if there is none."""
    return release_of(metadata.version("vllm")) if importlib.util.find_spec("vllm") else 0


def _imported(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except Exception as error:
        raise RunError(f"cannot import vLLM's engine: {type(error).__name__}: {error}") from error
