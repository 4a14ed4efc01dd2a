"""Finds the files of the code under test, without importing them."""

import os
import re
import sys
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

import msgspec

from cluster.parts import OWN_PACKAGES
from cluster.protocol.config import Config
from cluster.search.probes import imported_files
from cluster.subjects.registry import subject_for

_MODULE_AND_NAME = re.compile(r"([A-Za-z_][\w.]*):[A-Za-z_][\w.]*")


def home_of(name: str) -> Path | None:
    """The folder or file of a top-level package or module."""
    try:
        spec = find_spec(name)
    except ValueError:  # a notebook's or a script's
        return None
    if spec and spec.submodule_search_locations:
        return Path(next(iter(spec.submodule_search_locations)))
    return Path(spec.origin) if spec and spec.origin and spec.has_location else None


def python_files(home: Path) -> dict[str, Path]:
    """By name, such as `vllm/v1/request.py`."""
    if not home.is_dir():
        return {home.name: home} if home.suffix == ".py" and home.is_file() else {}
    start = len(str(home)) - len(home.name)
    return {
        f"{folder[start:]}/{name}": Path(folder, name)
        for folder, _, names in sorted(os.walk(home, followlinks=True))
        for name in sorted(names)
        if name.endswith(".py")
    }


def engine_files(config: Config) -> dict[str, Path]:
    """Those of the engine's scheduler, KV managers and connectors."""
    subject = subject_for(config)
    home = home_of(subject.package) if subject.space.folders else None
    return {
        f"{subject.package}/{Path(folder).parent}/{name}".replace("/./", "/"): path
        for folder in subject.space.folders
        for name, path in (python_files(home / folder) if home else {}).items()
    }


def own_modules(config: Config) -> list[str]:
    """The user's, as the config names them."""
    section = msgspec.to_builtins(getattr(config, config.subject, None))
    others = (*OWN_PACKAGES, subject_for(config).package)
    names = dict.fromkeys(_modules_in([config.parts, config.bugs, section]))
    return [name for name in names if name.partition(".")[0] not in others]


def files_for_feedback(config: Config) -> dict[str, Path]:
    """The engine's, and the user's modules with the packages around them, as far as they are imported."""
    files, imported = engine_files(config), imported_files()
    for name in own_modules(config):
        package = name.rpartition(".")[0] or name
        for other, module in list(sys.modules.items()):
            is_near = f"{other}.".startswith(f"{package}.") and ".test_" not in other
            if (other == name or is_near) and (file := getattr(module, "__file__", None) or "").endswith(
                ".py"
            ):
                files[f"{other.replace('.', '/')}.py"] = Path(file)
    return {name: path for name, path in files.items() if str(path) in imported and path.is_file()}


def _modules_in(value: object, key: str = "") -> Iterator[str]:
    if isinstance(value, dict):
        for inner_key, inner in value.items():
            yield from _modules_in(inner, str(inner_key))
    elif isinstance(value, list | tuple):
        for inner in value:
            yield from _modules_in(inner)
    elif isinstance(value, str) and key.endswith("module_path"):
        yield value
    elif isinstance(value, str) and (named := _MODULE_AND_NAME.fullmatch(value)):
        yield named[1]
