"""How a hunt draws a connector's options, from the one list that its harness has of them."""

from collections.abc import Callable, Mapping
from random import Random
from typing import Any, NamedTuple

from cluster.protocol.config import Config

TIER_BLOCKS = (4, 8, 16, 64, 64, 256)  # the sizes of store that a hunt draws
_EAGER_SHARE = 0.3  # of the draws set most options at once, or few pairs of them would ever meet
_EAGER_FACTOR = 3


class Drawn(NamedTuple):
    values: tuple[Any, ...] | Callable[[Config], list[Any]]
    share: float = 0.15  # of the scenarios that set it. At 1 it is required, and the shrinker leaves it in
    since: int = 0  # the first release that has it
    suits: Callable[[Config, dict[str, Any]], object] = lambda *_: True  # given the options drawn before it


Options = Mapping[str, Drawn | str]
"""Every key of a `kv_connector_extra_config`: how it is drawn, or why it is not."""


def draw_options(
    options: Options, config: Config, release: int, rng: Random, given: Mapping[str, Any] = {}
) -> dict[str, Any]:
    """What is `given` stays, but for an option that every config must give."""
    drawn, factor = dict(given), _EAGER_FACTOR if rng.random() < _EAGER_SHARE else 1
    for key, option in options.items():
        if isinstance(option, str) or release < option.since or not option.suits(config, drawn):
            continue
        share = max(option.share, min(0.7, factor * option.share))
        if rng.random() < share and (key not in given or is_required(options, key)):
            drawn[key] = rng.choice(option.values(config) if callable(option.values) else option.values)
    return drawn


def is_required(options: Options, key: str) -> bool:
    option = options.get(key)
    return isinstance(option, Drawn) and option.share == 1
