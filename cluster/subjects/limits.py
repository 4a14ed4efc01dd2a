"""What a subject cannot run. A run is refused with a limit's message, and a hunt's scenario is repaired."""

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from msgspec.structs import replace

from cluster.protocol.config import Config, Dimension
from cluster.protocol.errors import InputError
from cluster.protocol.faults import CALL_KINDS

_MOST_ROUNDS = 4  # one repair may break another limit


class Limit(NamedTuple):
    message: str
    broken: Callable[[Config], object]
    repairs: Mapping[Dimension, Callable[[Config], Config]] = {}  # the first whose dimension the hunt varies


def refuse_broken(limits: Iterable[Limit], config: Config) -> None:
    for limit in limits:
        if limit.broken(config):
            raise InputError(limit.message)


def repaired(limits: Callable[[Config], Iterable[Limit]], config: Config) -> Config:
    """What cannot be repaired stays, and is refused."""
    for _ in range(_MOST_ROUNDS):
        before = config
        for limit in limits(before):
            allowed = [
                repair for dimension, repair in limit.repairs.items() if dimension in config.search.vary
            ]
            if allowed and limit.broken(config):
                config = allowed[0](config)
        if config == before:
            break
    return config


def with_call_faults(config: Config) -> Config:
    """A scenario's faults are drawn after its set-up, from these kinds."""
    if config.search.faults is not None:
        return config
    return replace(config, search=replace(config.search, faults=(*config.search.kinds, *CALL_KINDS)))


def with_engine(config: Config, **changes: object) -> Config:
    return replace(config, engine=replace(config.engine, **changes))
