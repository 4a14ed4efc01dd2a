"""Builds a node's parts, each with whatever subclasses the config puts in its place."""

from collections.abc import Iterable
from functools import cache
from typing import TypeVar, cast

from cluster.engine.connector import Connector

T = TypeVar("T")

_OWN_PACKAGES = ("cluster", "prefill", "decode")


def replaced_part(override: type) -> type | None:
    """The nearest of kvrig's own classes that it derives from."""
    return next((c for c in override.__mro__[1:] if c.__module__.split(".")[0] in _OWN_PACKAGES), None)


@cache
def _combine(bases: tuple[type, ...]) -> type:
    return type(bases[-1].__name__, bases, {})


class Parts:
    def __init__(self, overrides: Iterable[type] = ()) -> None:
        found = [(override, replaced_part(override)) for override in dict.fromkeys(overrides)]
        # A new connector joins the others; any other subclass takes the place of its base.
        self.connectors: list[type[Connector]] = [override for override, base in found if base is Connector]
        self._overrides = [(override, base) for override, base in found if base is not Connector]

    def __getitem__(self, part: type[T]) -> type[T]:
        """The class to build for `part`. Several overrides of one part are stacked."""
        mixins = [override for override, base in self._overrides if base and issubclass(part, base)]
        return cast(type[T], _combine((*mixins, part))) if mixins else part
