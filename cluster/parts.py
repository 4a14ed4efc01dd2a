"""Loads the classes that a config's `bugs` and `parts` name, and puts each in the place of its base."""

import difflib
import importlib
import pkgutil
from collections.abc import Iterable
from functools import cache
from typing import Any, ClassVar, TypeVar, cast

from cluster.protocol.config import Config
from cluster.protocol.errors import InputError
from cluster.protocol.results import Check

T = TypeVar("T")

OWN_PACKAGES = ("cluster", "prefill", "decode")
_BUG_MODULES = (
    "cluster.engine.bugs",
    "cluster.engine.kv.bugs",
    "cluster.engine.ranks.bugs",
    "cluster.engine.stores.bugs",
    "cluster.engine.stores.experts.bugs",
    "prefill.bugs",
    "decode.bugs",
)


class Bug:
    """Mixed into a subclass that overrides one decision of a part. Its docstring says what the mistake is."""

    name: ClassVar[str]
    check: ClassVar[Check]  # that its shipped scenario fails
    source: ClassVar[str]


class Stackable:
    """A part of which there are several at once. A direct subclass joins the others, and replaces none."""


class Parts:
    def __init__(self, overrides: Iterable[type] = ()) -> None:
        self._overrides = [(override, replaced_part(override)) for override in dict.fromkeys(overrides)]

    def __getitem__(self, part: type[T]) -> type[T]:
        """The class to build for `part`. Several overrides of one part are combined."""
        mixins = [
            override
            for override, base in self._overrides
            if issubclass(part, base) and Stackable not in base.__bases__
        ]
        return cast(type[T], _combine((*mixins, part))) if mixins else part

    def added(self, part: type[T]) -> list[type[T]]:
        """The direct subclasses of a `Stackable` part."""
        return [override for override, base in self._overrides if base is part]


def replaced_part(override: type) -> type:
    """The nearest of kvrig's own classes that it derives from, or `object`."""
    return next((c for c in override.__mro__[1:] if c.__module__.split(".")[0] in OWN_PACKAGES), object)


def parts_for(config: Config) -> Parts:
    """Raises InputError for a bug or part that cannot be loaded."""
    return _parts(config.bugs, config.parts)


def own_parts(config: Config) -> list[type]:
    """Those of the config's parts and bugs that are the user's code."""
    named = [("bugs", bug) for bug in config.bugs if ":" in bug] + [("parts", part) for part in config.parts]
    return [load_object(key, path) for key, path in named]


@cache
def catalogue() -> dict[str, type[Bug]]:
    members = [member for name in _BUG_MODULES for member in vars(importlib.import_module(name)).values()]
    bugs = [m for m in members if isinstance(m, type) and issubclass(m, Bug) and m is not Bug]
    return {bug.name: bug for bug in sorted(bugs, key=lambda bug: bug.name)}


def load_object(key: str, path: str) -> Any:
    """What a user's `module:name` names. `key` is where the config has it."""
    if ":" not in path:
        raise InputError(f"{key}: {path!r} is not of the form module:name")
    try:
        return pkgutil.resolve_name(path)
    except (Exception, SystemExit) as error:  # importing runs the user's code
        hint = "; is its folder on PYTHONPATH?" if isinstance(error, ModuleNotFoundError) else ""
        raise InputError(f"{key}: cannot load {path!r}: {type(error).__name__}: {error}{hint}") from error


@cache
def _combine(bases: tuple[type, ...]) -> type:
    return type(bases[-1].__name__, bases, {})


@cache
def _parts(bugs: tuple[str, ...], parts: tuple[str, ...]) -> Parts:
    return Parts([_bug(name) for name in bugs] + [load_object("parts", path) for path in parts])


def _bug(name: str) -> Any:
    if ":" in name:
        return load_object("bugs", name)
    if name not in catalogue():
        nearest = difflib.get_close_matches(name, catalogue(), n=1)
        hint = f"did you mean {nearest[0]!r}? " if nearest else ""
        raise InputError(f"bugs: no bug is named {name!r}; {hint}`kvrig bugs` lists them")
    return catalogue()[name]
