"""The one place that turns names in a config into code: roles, subjects, parts and catalogued bugs."""

import difflib
import importlib
from functools import cache
from typing import Any

from cluster.driver.router import Router
from cluster.engine.admission import Admitter
from cluster.engine.connector import Connector
from cluster.engine.kv.cache import KvCache
from cluster.engine.kv.zeroing import Zeroing
from cluster.engine.loads import Loads
from cluster.engine.node import Node, RoleParts
from cluster.engine.parts import Parts, replaced_part
from cluster.engine.policy import Policy
from cluster.engine.scheduler import Scheduler
from cluster.engine.stores.experts.announcer import Announcer
from cluster.engine.stores.experts.capture import Capture
from cluster.engine.stores.experts.store import Writer
from cluster.protocol.bugs import Bug
from cluster.protocol.config import Config
from cluster.protocol.errors import InputError
from cluster.protocol.ids import Address, Role
from cluster.protocol.layout import Layout
from cluster.protocol.subject import Rules, Subject
from cluster.rig.writer import BackgroundWriter

_ROLES = {"prefill": "prefill.role:ROLE", "decode": "decode.role:ROLE", "colocated": "decode.role:ROLE"}
# Whatever is built through `Parts`. A subclass of anything else would be left out in silence.
_REPLACEABLE = (
    Connector,
    Policy,
    Router,
    Node,
    Scheduler,
    Admitter,
    Loads,
    KvCache,
    Zeroing,
    Announcer,
    Capture,
)
_SUBJECTS = {"vllm": "cluster.subjects.vllm.rules:RULES"}
_BUG_MODULES = (
    "cluster.engine.bugs",
    "cluster.engine.kv.bugs",
    "cluster.engine.stores.bugs",
    "cluster.engine.stores.experts.bugs",
    "prefill.bugs",
    "decode.bugs",
)


def resolve(path: str) -> Any:
    """The object that `module:name` names."""
    module, _, name = path.partition(":")
    return getattr(importlib.import_module(module), name)


@cache
def catalogue() -> dict[str, type[Bug]]:
    members = [member for name in _BUG_MODULES for member in vars(importlib.import_module(name)).values()]
    bugs = [m for m in members if isinstance(m, type) and issubclass(m, Bug) and m is not Bug]
    return {bug.name: bug for bug in sorted(bugs, key=lambda bug: bug.name)}


def parts_for(config: Config) -> Parts:
    """Raises InputError for a bug or part that cannot be used."""
    return _parts(config.bugs, config.parts)


def check_parts(config: Config) -> None:
    parts_for(config)
    if config.subject != "builtin" and (config.bugs or config.parts):
        raise InputError(f"bugs, parts: these change kvrig's own engine, but the subject is {config.subject}")


class _Builtin(Rules):
    def build(self, config: Config, layout: Layout, me: Address, role: Role) -> Subject:
        parts = parts_for(config)
        role_parts: RoleParts = resolve(_ROLES[role])
        writer = BackgroundWriter if config.runtime == "ray" else Writer
        return parts[Node](config, layout, me, role_parts, parts, writer)


def rules_for(config: Config) -> Rules:
    rules: Rules = resolve(_SUBJECTS[config.subject]) if config.subject in _SUBJECTS else _Builtin()
    return rules


@cache
def _parts(bugs: tuple[str, ...], parts: tuple[str, ...]) -> Parts:
    return Parts([_bug(name) for name in bugs] + [_own_part("parts", path) for path in parts])


def _bug(name: str) -> type:
    if ":" in name:
        return _own_part("bugs", name)
    if name not in catalogue():
        nearest = difflib.get_close_matches(name, catalogue(), n=1)
        hint = f"did you mean {nearest[0]!r}? " if nearest else ""
        raise InputError(f"bugs: no bug is named {name!r}; {hint}`kvrig bugs` lists them")
    return catalogue()[name]


def _own_part(key: str, path: str) -> type:
    if ":" not in path:
        raise InputError(f"{key}: {path!r} is not of the form module:Class")
    try:
        part = resolve(path)
    except Exception as error:  # importing runs the user's code
        hint = "; is its folder on PYTHONPATH?" if isinstance(error, ModuleNotFoundError) else ""
        raise InputError(f"{key}: cannot load {path!r}: {type(error).__name__}: {error}{hint}") from error
    if not isinstance(part, type) or not issubclass(replaced_part(part) or object, _REPLACEABLE):
        names = ", ".join(kind.__name__ for kind in _REPLACEABLE)
        raise InputError(f"{key}: {path!r} is not a subclass of a part that can be replaced: {names}")
    return part
