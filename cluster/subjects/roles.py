"""Lists the settings of a deployment's roles."""

from collections.abc import Iterator, Mapping
from typing import Any

from cluster.protocol.ids import Role
from cluster.protocol.subject import Setting


def by_role(given: Mapping[Role, Mapping[str, Any]]) -> Iterator[Setting]:
    """One that every role has alike is listed once."""
    first, last = given[min(given)], given[max(given)]
    shared = {name: value for name, value in first.items() if name in last and last[name] == value}
    yield from (Setting(*each) for each in shared.items())
    for role, own in given.items():
        yield from (Setting(name, value, role) for name, value in own.items() if name not in shared)
