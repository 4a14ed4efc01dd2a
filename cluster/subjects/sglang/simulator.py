"""Imports SGLang for the simulator: offline, without a GPU, and with every stand-in in its place."""

import atexit
import importlib
import logging
import os
import shutil
import sys
import tempfile
import warnings
from functools import cache
from typing import Any

from cluster.protocol.errors import InputError, RunError
from cluster.standins.patching import value_of, watching
from cluster.subjects.hosted.engine_log import count_log_of
from cluster.subjects.hosted.importing import importing_for_good
from cluster.subjects.sglang.installed import OFFLINE, READ_AT_IMPORT, TESTED, home, version
from cluster.subjects.sglang.model.placeholders import install_placeholders


def import_sglang(allow_untested: bool) -> None:
    if version().partition("+")[0] != TESTED and not allow_untested:
        raise InputError(
            f"subject: kvrig is tested with SGLang {TESTED}, but this is {version()}; add "
            "`--set sglang.allow_untested=true` to try it anyway (releases before 1.0 cannot run)"
        )
    _import()


@cache
@importing_for_good()
def _import() -> None:
    try:
        _import_packages()
        from cluster.subjects.sglang.listeners import install

        install()
    except Exception as error:
        raise RunError(
            f"cannot import the scheduler of SGLang {version()}: {type(error).__name__}: {error}"
        ) from error
    importlib.import_module("torch").set_num_threads(1)  # its tensors are tiny


def _import_packages() -> None:
    # A run depends on its config alone: `sglang.env` is the way to set these.
    for name in [name for name in os.environ if name.startswith(("SGLANG_", "SGL_"))]:
        del os.environ[name]
    scratch = tempfile.mkdtemp(prefix="kvrig-sglang-")
    atexit.register(shutil.rmtree, scratch, ignore_errors=True)
    os.environ.update(OFFLINE, SGLANG_CACHE_DIR=scratch)
    # It would log every injected fault as an error, and warnings for each scheduler built.
    count_log_of("sglang")
    logging.root.addFilter(lambda record: not record.pathname.startswith(str(home())))
    warnings.filterwarnings("ignore", module=r"sglang\.")
    install_placeholders()
    from cluster.standins.install import install_standins

    install_standins()
    with watching({(value_of("sglang.srt.environ:EnvField"), "get"): _note_variable}):
        for name in "managers.scheduler", "disaggregation.mooncake", "disaggregation.nixl", "models.registry":
            importlib.import_module(f"sglang.srt.{name}")


def _note_variable(get: Any, variable: Any) -> Any:
    if sys._getframe(2).f_code.co_name == "<module>":
        READ_AT_IMPORT.add(variable.name)
    return get(variable)
