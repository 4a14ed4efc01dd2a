"""Tells a crash of the code under test, which is a finding, from a failure of kvrig's adapter."""

import re
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from types import FrameType

from cluster.protocol.errors import InputError, RunError
from cluster.standins.errors import EngineFault, SimulatorError
from cluster.standins.folder import without_folder

# An error in one of these is laid to its caller.
_LIBRARIES = sys.stdlib_module_names | {"msgspec", "numpy", "psutil", "pydantic", "torch", "triton"}
# These only pass a call on, or fail where the real thing would.
_GO_BETWEENS = (
    "cluster.standins.patching",
    "cluster.standins.device.cuda",
    "cluster.standins.device.tensors",
    "cluster.standins.python.containment",
    "cluster.subjects.vllm.harness",
)
_STAND_FOR_LIBRARIES = ("cluster.standins.libraries.", "cluster.standins.calls")
_EXAMPLES = ("cluster.subjects.vllm.example", "cluster.subjects.vllm.real.example")  # they stand for a user's
_ADAPTERS = ("cluster.subjects.", "cluster.standins.")
_STACK_FRAMES = 8


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", ""))


def _is_kvrigs(module: str) -> bool:
    return module.startswith("cluster.") and module not in _EXAMPLES


def is_under_test(frame: FrameType) -> bool:
    """Whether it is an engine's or a user's, and neither kvrig's nor a library's."""
    return not _is_kvrigs(_module(frame)) and _module(frame).partition(".")[0] not in _LIBRARIES


def _frames(error: BaseException) -> list[tuple[FrameType, int]]:
    """Down to the one that is to blame."""
    frames = list(traceback.walk_tb(error.__traceback__))
    while len(frames) > 1 and (
        _module(frames[-1][0]).partition(".")[0] in _LIBRARIES or _module(frames[-1][0]) in _GO_BETWEENS
    ):
        frames.pop()
    while len(frames) > 1 and _came_from_a_library(error) and _is_kvrigs(_module(frames[-1][0])):
        frames.pop()
    return frames


def _came_from_a_library(error: BaseException) -> bool:
    """The stand-in raised as the real one would, so the line that called it is to blame."""
    return isinstance(error, EngineFault) and type(error).__module__.startswith(_STAND_FOR_LIBRARIES)


@contextmanager
def as_run_error() -> Iterator[None]:
    try:
        yield
    except SimulatorError as error:
        raise RunError(str(error)) from error


def raise_if_adapter_failed(error: BaseException, package: str, starting: bool = False) -> None:
    """An engine whose interface has changed mostly shows as an error in the adapter's own lines."""
    if isinstance(error, InputError | RunError):
        raise error
    if isinstance(error, SimulatorError):
        raise RunError(str(error)) from error
    culprits = [_module(frame) for frame, _ in _frames(error)[-1:]]
    if isinstance(error, AttributeError) and error.obj is not None:  # a stand-in may lack what is asked of it
        culprits.append(type(error.obj).__module__)
    # The engine itself imports late what only a GPU's build has. A user's missing import is their own.
    lacks_a_module = isinstance(error, ImportError) and culprits[0].partition(".")[0] == package
    ours = any(_is_kvrigs(module) and module not in _GO_BETWEENS for module in culprits)
    if lacks_a_module or _misfits(error, package, starting) or (ours and not isinstance(error, EngineFault)):
        raise RunError(
            f"kvrig's adapter does not fit {package} {import_module(package).__version__}: "
            f"{_in_words(error, package)}. This is no finding: an interface has changed, or kvrig has a bug"
        ) from error


def _misfits(error: BaseException, package: str, starting: bool) -> bool:
    """Whether the engine has called one of kvrig's functions or classes in a way that it does not take, or
    cannot even start on them, with no connector's code involved."""
    frames = [frame for frame, _ in _frames(error)]
    if not frames or _module(frames[-1]).partition(".")[0] != package:
        return False
    if starting and isinstance(error, TypeError | AttributeError | NotImplementedError):
        modules = [_module(frame) for frame in frames]
        if not any("kv_transfer" in module or "disaggregation" in module for module in modules):
            return True
    if isinstance(error, NotImplementedError):
        receiver = frames[-1].f_locals.get("cls") or type(frames[-1].f_locals.get("self"))
        return _is_kvrigs(receiver.__module__)
    called = re.match(r"(?:Can't instantiate abstract class )?(\w+)(?:[\w.<>]*\(\)| with)", str(error))
    ours = [module for name, module in tuple(sys.modules.items()) if name.startswith(_ADAPTERS)]
    if not (isinstance(error, TypeError) and called):
        return False
    return any(_is_kvrigs(getattr(vars(module).get(called[1]), "__module__", "")) for module in ours)


def engine_crash(error: BaseException, package: str) -> str:
    """The crash in words, with the engine's files named from its root. Raises if the crash is kvrig's."""
    raise_if_adapter_failed(error, package)
    return _in_words(error, package)


def stack_of(error: BaseException, package: str) -> tuple[str, ...]:
    """The last calls of the code under test, outermost first."""
    frames = [each for each in _frames(error) if not _is_kvrigs(_module(each[0]))]
    return tuple(_place(*each, package) for each in frames[-_STACK_FRAMES:])


def _in_words(error: BaseException, package: str) -> str:
    """The same on every machine, so that a hunt can group crashes by it."""
    frames = list(traceback.walk_tb(error.__traceback__))
    below = frames[len(_frames(error)) :]
    if _came_from_a_library(error) or any(_module(frame) in _GO_BETWEENS[1:] for frame, _ in below):
        frames = _frames(error)
    line = traceback.StackSummary.extract(iter(frames[-1:]))[0].line
    return f"{type(error).__name__} at {_place(*frames[-1], package)}: {without_folder(str(error)) or line}"


def _place(frame: FrameType, line: int, package: str) -> str:
    home, file = Path(import_module(package).__file__ or "").parent, Path(frame.f_code.co_filename)
    name = file.relative_to(home.parent) if file.is_relative_to(home) else file.name
    return f"{name}:{line} in {frame.f_code.co_name}"
