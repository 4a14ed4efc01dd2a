"""Finds the installed SGLang, without importing it."""

import importlib
import importlib.metadata
import importlib.util
from functools import cache
from pathlib import Path

from cluster.protocol.errors import InputError

TESTED = "1.0.1"

OFFLINE = {
    "CUDA_VISIBLE_DEVICES": "",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "SGLANG_HOST_IP": "127.0.0.1",
    "SGLANG_RUST_BUILD_MODE": "never",
    "SGLANG_USE_CPU_ENGINE": "1",
    "TORCH_COMPILE_DISABLE": "1",
}

READ_AT_IMPORT: set[str] = set()  # variables that SGLang keeps in a module's constant


@cache
def home() -> Path:
    """The folder of the `sglang` package."""
    spec = importlib.util.find_spec("sglang")
    if spec is None or spec.origin is None:
        raise InputError(
            "subject: SGLang is not installed in this environment; install kvrig into your SGLang "
            "environment, or make a CPU-only one with `.ci/sglang-env` in kvrig's checkout "
            "(see docs/sglang.md)"
        )
    return Path(spec.origin).parent


@cache
def version() -> str:
    """Of the package that Python will import. A bare checkout on the path has none."""
    found = importlib.metadata.distributions(name="sglang", path=[str(home().parent)])
    return next((each.version for each in found), None) or _editable_version() or "an unnumbered checkout"


def _editable_version() -> str | None:
    for each in importlib.metadata.distributions(name="sglang"):
        if home().parent.as_uri() in (each.read_text("direct_url.json") or ""):
            return each.version
    return None
