"""Loads a config from a file or a shipped name, with overrides, and writes one back."""

import difflib
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from cluster.config.migrations import migrated
from cluster.config.overrides import set_key
from cluster.config.profiles import configs_folder, shipped_profiles, with_profile_values
from cluster.config.rules import check_rules
from cluster.config.schema import BadKey, dotted, split_key, to_config
from cluster.config.text import read_text, shown
from cluster.config.yaml_text import MAX_DEPTH, Document, KeyPath, dump_yaml
from cluster.protocol.config import BUILTIN_MODELS, FROM_GPU, Config, Engine
from cluster.protocol.errors import InputError
from cluster.subjects.registry import SUBJECTS, FullConfig, subject_for

MAX_CONFIG_BYTES = 4 << 20

_PLANNING_WARM_UP_S = 300  # a window that starts with empty queues and caches gives a wrong answer
_FILES = ("workload.file", "workload.shots.file")
_NAMES_OR_PATHS = ("model", "cost.profile")


def shipped_configs() -> dict[str, Path]:
    folders = [configs_folder() / name for name in ("experiments", "bugs", *SUBJECTS)]
    return {path.stem: path for folder in folders for path in sorted(folder.glob("*.yaml"))}


def load_config(name_or_path: str | Path, overrides: Sequence[str] = ()) -> Config:
    """Each override is `dotted.key=value`. Every path in the result is absolute."""
    path = _find(name_or_path)
    document = Document(read_text(path, MAX_CONFIG_BYTES), str(path))
    if not isinstance(document.data, dict):
        found = "it is empty" if document.data is None else f"it holds {shown(document.data)}"
        raise InputError(f"{path}: a config is a mapping such as `runtime: sim`, but {found}")
    data = _absolute_paths(document.data, (), path.parent)
    places = {key: f"{path} line {line}" for key, line in document.lines.items()}
    try:
        for override in overrides:
            key, value = _parse_override(override)
            places = {other: place for other, place in places.items() if other[: len(key)] != key}
            for depth in range(1, len(key) + 1):
                places.setdefault(key[:depth], f"{path} with --set {override[:80]}")
            set_key(data, key, _absolute_paths(value, key, Path.cwd()))
        return _validated(data)
    except BadKey as error:
        around = (error.path[:depth] for depth in range(len(error.path), 0, -1))
        place = next((places[key] for key in around if key in places), path)
        raise InputError(f"{place}: {error}") from None


def with_values(config: Config, values: Mapping[str, Any]) -> Config:
    """A validated copy in which each dotted key has a new value."""
    data = _plain(config)
    if not config.cost.gpu and config.engine.blocks == Engine().blocks:
        del data["engine"]["blocks"]  # so that a new `cost.gpu` sizes the pool
    try:
        # A profile goes first, or it would undo a value for the link.
        for key, value in sorted(values.items(), key=lambda pair: pair[0] != "cost.profile"):
            set_key(data, _key_path(key), _plain(value))
        return _validated(data)
    except BadKey as error:
        raise InputError(str(error)) from None


def config_from(data: dict[str, Any]) -> Config:
    """Of data that kvrig itself wrote, and that names no file."""
    return _validated(data)


def dump_config(config: Config, defaults: bool = True) -> str:
    """YAML that loads as the same config. Without `defaults`, only what differs from them."""
    return dump_yaml(config_data(config, defaults))


def config_data(config: Config, defaults: bool) -> dict[str, Any]:
    data: dict[str, Any] = _plain(config)
    if not defaults:
        data = {"version": config.version} | _differences(data, _plain(FullConfig()))
        if config.cost.gpu and config.engine.blocks != FROM_GPU:  # there, leaving it out means another size
            set_key(data, ("engine", "blocks"), config.engine.blocks)
    return data


def _find(name_or_path: str | Path) -> Path:
    shipped, name = shipped_configs(), str(name_or_path)
    path = Path(os.path.expanduser(name))
    if name in shipped and not os.path.isfile(path):
        return shipped[name]
    if os.path.isfile(path / "config.yaml"):
        raise InputError(f"{name} is a folder; did you mean {path / 'config.yaml'}?")
    if os.path.exists(path):
        return path
    close = difflib.get_close_matches(path.stem, shipped, n=1)
    experiments = [name for name, file in shipped.items() if file.parent.name == "experiments"]
    hint = f"did you mean `{close[0]}`?" if close else f"shipped experiments: {', '.join(experiments)}"
    raise InputError(f"{name}: no such file or shipped config; {hint}")


def _key_path(key: str) -> KeyPath:
    path = split_key(key)
    if not 1 <= len(path) <= MAX_DEPTH:
        raise InputError(f"{shown(key)} is not a dotted key such as engine.blocks")
    return path


def _parse_override(override: str) -> tuple[KeyPath, Any]:
    key, equals, text = override.partition("=")
    if not equals:
        raise InputError(f"--set {shown(override)}: write it as dotted.key=value")
    return _key_path(key), Document(text, f"--set {key}").data


def _absolute_paths(value: Any, path: KeyPath, base: Path) -> Any:
    if path == ("sweep",) and isinstance(value, dict):
        return {key: _absolute_paths(inner, ("sweep", *split_key(key)), base) for key, inner in value.items()}
    if path[:1] == ("sweep",) and isinstance(value, list):
        return [_absolute_paths(option, path[1:], base) for option in value]
    if path == ("router", "command") and isinstance(value, list):  # a word that names a file beside it
        return [
            os.path.abspath(base / word) if "." in str(word) and os.path.isfile(base / str(word)) else word
            for word in value
        ]
    if isinstance(value, dict):
        return {key: _absolute_paths(inner, (*path, key), base) for key, inner in value.items()}
    if isinstance(value, str) and value and dotted(path) in _FILES + _NAMES_OR_PATHS:
        absolute = os.path.abspath(base / os.path.expanduser(value))
        if dotted(path) in _FILES or value.startswith((".", "~")):
            return absolute
        if os.path.exists(absolute) and value not in (*BUILTIN_MODELS, *shipped_profiles()):
            return absolute
    return value


def _validated(data: dict[str, Any]) -> Config:
    data = migrated(_without_nulls(data))
    workers = data.get("workers")
    if isinstance(workers, dict) and not workers.get("colocated"):
        if "colocated" in workers and len(workers) == 1:
            raise BadKey(("workers", "colocated"), "must be at least 1")
        data["workers"] = {"prefill": 1, "decode": 1} | workers
    workload = data.setdefault("workload", {})
    if isinstance(workload, dict) and not workload.keys() & {"file", "synthetic", "requests"}:
        workload["synthetic"] = {}
    if isinstance(cost := data.get("cost"), dict) and "profile" in cost:
        data["cost"] = with_profile_values(cost)
    config = to_config(data)
    config = subject_for(config).settled(config)
    check_rules(config)
    if config.cost.gpu and config.runtime == "sim" and "blocks" not in data.get("engine", {}):
        config = replace(config, engine=replace(config.engine, blocks=FROM_GPU))
    if config.fewest_gpus and config.workload.duration_s and config.workload.warm_up_s is None:
        config = replace(config, workload=replace(config.workload, warm_up_s=_PLANNING_WARM_UP_S))
    return config


def _without_nulls(value: Any) -> Any:
    """A key with nothing after it, as when its lines are commented out, is unset."""
    if isinstance(value, dict):
        return {key: _without_nulls(inner) for key, inner in value.items() if inner is not None}
    if isinstance(value, list | tuple):
        return [_without_nulls(inner) for inner in value]
    return value


def _plain(value: Any) -> Any:
    data = _without_nulls(msgspec.to_builtins(value))
    if isinstance(value, Config) and value.engine.blocks == FROM_GPU:
        del data["engine"]["blocks"]
    return data


def _differences(data: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _differences(value, defaults[key]) if isinstance(defaults.get(key), dict) else value
        for key, value in data.items()
        if value != defaults.get(key)
    }
