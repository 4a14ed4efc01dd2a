"""What stands out in a scenario. A title names it, and a shipped finding's conditions ask for it."""

from collections.abc import Callable, Container, Iterable, Iterator
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from cluster.protocol.config import Config
from cluster.protocol.workload import InlineRequest, Workload
from cluster.subjects.groups import groups_of, has_kind
from cluster.subjects.registry import subject_for


class Feature(NamedTuple):
    words: str  # they complete "with"
    is_in: Callable[[Config], object]


def _a_request(has: Callable[[InlineRequest], object]) -> Callable[[Config], bool]:
    return lambda config: any(map(has, config.workload.requests or ()))


FEATURES = {
    "prompts": Feature("several prompts in one call", _a_request(lambda each: each.prompts)),
    "choices": Feature("`n` above 1", _a_request(lambda each: each.n > 1)),
    "stop-token": Feature("a stop token", _a_request(lambda each: each.stop_token_ids)),
    "streaming": Feature("streaming input", _a_request(lambda each: each.pieces)),
    "images": Feature("images", _a_request(lambda each: each.images)),
    "adapters": Feature("LoRA adapters", _a_request(lambda each: each.adapter)),
    "salts": Feature("cache salts", _a_request(lambda each: each.cache_salt)),
    "priorities": Feature("priorities", _a_request(lambda each: each.priority)),
    "mamba": Feature("Mamba layers", lambda config: has_kind(config, "recurrent")),
    "window": Feature("a sliding window", lambda config: has_kind(config, "window")),
    "private-window": Feature("a private window", lambda config: has_kind(config, "private_window")),
    "ring": Feature("a ring buffer", lambda config: has_kind(config, "ring")),
    "drafts": Feature("speculative decoding", lambda config: config.engine.draft_tokens),
    "experts": Feature("routed experts", lambda config: config.capture_experts),
    "ranks": Feature("several ranks", lambda config: config.has_ranks),
}


def as_run(config: Config, fired: Container[int]) -> Config:
    """With only the faults that fired, which are given by index."""
    return replace(config, faults=tuple(each for n, each in enumerate(config.faults) if n in fired))


def features_of(config: Config) -> list[str]:
    return [name for name, feature in FEATURES.items() if feature.is_in(config)]


def traits_of(config: Config) -> set[str]:
    """Its connectors, features and `fault:KIND`, and each setting as `key=value` and, if on, as `key`."""
    plain = replace(config, groups=groups_of(config), workload=Workload(), faults=(), fails=None)
    return {
        *subject_for(config).connectors(config),
        *features_of(config),
        *(f"fault:{fault.kind}" for fault in config.faults),
        *["fault"] * bool(config.faults),
        *["host-tier"] * bool(config.offload.blocks),
        *_settings("", msgspec.to_builtins(plain)),
    }


def all_hold(conditions: Iterable[str], traits: set[str]) -> bool:
    return all(_holds(condition, traits) for condition in conditions)


def _holds(condition: str, traits: set[str]) -> bool:
    if condition.startswith("!"):
        return condition[1:] not in traits
    return not traits.isdisjoint(condition.split("|"))


def _settings(key: str, value: object) -> Iterator[str]:
    if isinstance(value, dict):
        for name, inner in value.items():
            yield from _settings(name, inner)
    elif isinstance(value, list | tuple):
        for inner in value:
            yield from _settings(key, inner)
    else:
        yield f"{key}={value}"
        if value:
            yield key
