"""The one way to replace or watch a name. A name is `module:path`, as `pkgutil.resolve_name` takes it.

A name is replaced for the whole program, so that a connector needs no adapter. Nothing changes unless every
name of a call is there.
"""

import functools
import importlib.util
import inspect
import pkgutil
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any
from unittest import mock

from cluster.standins.errors import SimulatorError
from cluster.standins.world import current, this_thread

Function = Callable[..., Any]


def find(name: str) -> tuple[Any, str, Any]:
    """What holds it, its last name, and its value."""
    holder, attribute = re.split(r"[:.](?=\w+$)", name)
    try:
        owner = pkgutil.resolve_name(holder if ":" in holder else f"{holder}:")
        return owner, attribute, getattr(owner, attribute)
    except (ImportError, AttributeError) as error:
        raise SimulatorError(f"kvrig replaces {name}, and cannot find it: {error}") from error


def value_of(name: str) -> Any:
    return find(name)[2]


def assign(values: Mapping[str, object]) -> None:
    """For every caller, and in that one place."""
    for (owner, attribute, _), value in zip(list(map(find, values)), values.values(), strict=True):
        setattr(owner, attribute, value)


def assign_everywhere(values: Mapping[str, object]) -> None:
    """Also where a module has taken the name already, as `from time import sleep` does."""
    found = {name: find(name) for name in values}
    taken = {id(real): values[name] for name, (owner, _, real) in found.items() if inspect.ismodule(owner)}
    assign(values)
    for name, module in tuple(sys.modules.items()) if taken else ():
        if issubclass(type(module), ModuleType) and name not in (
            "_thread",
            "_queue",
            "posix",
        ):  # the real ones stay there
            names = object.__getattribute__(module, "__dict__")  # without waking a lazy module
            names.update({key: taken[id(value)] for key, value in names.items() if id(value) in taken})


def simulate(standins: Mapping[str, Function]) -> None:
    """Simulated threads get the stand-in, and all others still get the real thing."""
    assign_everywhere({name: _by_caller(name, standin) for name, standin in standins.items()})


def simulate_around(wrappers: Mapping[str, Function]) -> None:
    """As `simulate`, for stand-ins that take the real function as their first argument."""
    simulate({name: functools.partial(wrapper, value_of(name)) for name, wrapper in wrappers.items()})


def wrap(wrappers: Mapping[str, Function]) -> None:
    """Every caller gets the wrapper, which takes the real function as its first argument."""
    assign({name: _around(value_of(name), wrapper) for name, wrapper in wrappers.items()})


def around(owner: object, method: str, wrapper: Function) -> None:
    """As `wrap`, for one object."""
    setattr(owner, method, _around(getattr(owner, method), wrapper))


def after(owner: object, method: str, listener: Function) -> None:
    """The listener gets the call's result, and then its arguments."""

    def listen(real: Function, *arguments: Any, **keywords: Any) -> Any:
        result = real(*arguments, **keywords)
        listener(result, *arguments, **keywords)
        return result

    around(owner, method, listen)


@contextmanager
def watching(wrappers: Mapping[tuple[type, str], Function]) -> Iterator[None]:
    """As `wrap`, for methods by their class, and only for the duration."""
    with ExitStack() as stack:
        for (owner, name), wrapper in wrappers.items():
            stack.enter_context(mock.patch.object(owner, name, _around(getattr(owner, name), wrapper)))
        yield


@functools.cache
def one_for_each_process(name: str) -> None:
    """For the class method `module:Class.method` that gives a singleton, made with no arguments."""
    kind = find(name)[0]

    def instance() -> Any:
        attached = this_thread().process.attached
        if kind not in attached:
            attached[kind] = kind()
        return attached[kind]

    simulate({name: instance})


def provide(name: str, **contents: object) -> None:
    """Makes `import name` give a stand-in for a library, whether or not the library is installed."""
    module = importlib.util.module_from_spec(ModuleSpec(name, None, is_package=True))
    vars(module).update(contents)
    sys.modules[name] = module
    parent, _, child = name.rpartition(".")
    if parent:
        if parent not in sys.modules:
            provide(parent)
        setattr(sys.modules[parent], child, module)


def nothing(*_: object, **__: object) -> None:
    """The stand-in for a call that has no work here."""


def _around(real: Function, wrapper: Function) -> Function:
    @functools.wraps(real)
    def wrapped(*arguments: Any, **keywords: Any) -> Any:
        return wrapper(real, *arguments, **keywords)

    return wrapped


def _by_caller(name: str, standin: Function) -> Any:
    owner, attribute, real = find(name)
    if real is object.__new__:  # it refuses arguments once a class has a `__new__` of its own
        real = lambda kind, *_, **__: object.__new__(kind)  # noqa: E731

    @functools.wraps(real)
    def either(*arguments: Any, **keywords: Any) -> Any:
        return (standin if current() else real)(*arguments, **keywords)

    if inspect.isclass(owner):
        return staticmethod(either) if attribute == "__new__" else either
    if inspect.isfunction(real):
        return either
    # A built-in that a class keeps as an attribute does not become a method, so neither may this.
    return functools.update_wrapper(functools.partial(either), real)
