"""How a hunt draws vLLM's connectors, and how the shrinker makes them plainer."""

from collections.abc import Callable, Iterator
from functools import partial
from random import Random
from typing import Any

from msgspec.structs import replace

from cluster.protocol.config import Config, Offload, Workers
from cluster.protocol.ids import Role
from cluster.subjects.groups import has_kind
from cluster.subjects.vllm.connectors.drawing import TIER_BLOCKS, Drawn, Options, draw_options, is_required
from cluster.subjects.vllm.connectors.harness import kv_role
from cluster.subjects.vllm.harness import Settings
from cluster.subjects.vllm.options import options_of, with_options
from cluster.subjects.vllm.real_model import has_real_layers
from cluster.subjects.vllm.transfer_config import (
    chain,
    harness_for,
    leaves,
    settings_for,
    shipped_harnesses,
)

MULTI_OPTIONS: Options = {
    "connectors": "they are the connectors that were drawn",
    "load_policy": Drawn(("range_aware",), 0.25, since=36),
}
_OTHER_ROLE_SHARE = 0.25
_STRUCTURE = (
    "kv_connector",
    "kv_connector_module_path",
    "kv_connector_extra_config",
    "kv_role",
    "connectors",
)


def with_connectors(config: Config, release: int, rng: Random) -> Config:
    """A user's connectors stay, and the workers are fitted to them."""
    options, workers = options_of(config), config.workers
    given = options.kv_transfer_config
    if given and not set(workers.roles().values()) <= set(given):
        count = rng.choice([1, 1, 2])
        workers = Workers(colocated=count) if "colocated" in given else Workers(prefill=count, decode=1)
    if not given:
        hand_off = [] if workers.colocated else _drawn(True, 1, config, release, rng)
        stores = _drawn(False, rng.choice([0, 0, 1] if hand_off else [0, 1, 1, 1, 2]), config, release, rng)
        drawn = stores + hand_off if config.offload.first else hand_off + stores
        outer: Settings = {"kv_connector_extra_config": draw_options(MULTI_OPTIONS, config, release, rng)}
        given = {}
        for role in dict.fromkeys(workers.roles().values()) if drawn else ():
            usual = rng.random() >= _OTHER_ROLE_SHARE
            mine = [each | {"kv_role": _roles(each, role, config)[0 if usual else -1]} for each in drawn]
            given[role] = chain(mine, outer | {"kv_role": "kv_both" if usual else kv_role(role)}) or {}
    options = replace(options, kv_transfer_config=given, extra_config={})
    return replace(config, workers=workers, offload=Offload(), vllm=options)


def with_drawn_options(config: Config, release: int, rng: Random) -> Config:
    """For connectors that the config names. Each role gets the same draws, since two ends must agree."""
    seed = rng.random()

    def edit(role: Role, settings: Settings) -> Settings:
        same = Random(f"{seed}/{settings['kv_connector']}")
        extra = draw_options(harness_for(settings, config).options, config, release, same, _extra(settings))
        settings = settings | ({"kv_connector_extra_config": extra} if extra else {})
        return _with_role(config, 0 if rng.random() >= _OTHER_ROLE_SHARE else -1, role, settings)

    return _edited(config, edit)


def with_store_sizes(config: Config, blocks: int) -> Config:
    """`blocks` is one of `TIER_BLOCKS`, which a store's required option gives in its own unit."""

    def edit(_: Role, settings: Settings) -> Settings:
        sizes = {
            key: option.values(config)[TIER_BLOCKS.index(blocks)]
            for key, option in harness_for(settings, config).options.items()
            if isinstance(option, Drawn) and option.share == 1 and callable(option.values)
            if key in _extra(settings)
        }
        return settings | ({"kv_connector_extra_config": _extra(settings) | sizes} if sizes else {})

    return _edited(config, edit)


def has_small_store(config: Config) -> bool:
    return with_large_stores(config) != config


def with_large_stores(config: Config) -> Config:
    """Each holds at least the largest of `TIER_BLOCKS`."""

    def edit(_: Role, settings: Settings) -> Settings:
        extra, options = _extra(settings), harness_for(settings, config).options
        sizes = {key: max(extra[key], each[-1]) for key, each in _sizes(config, settings).items()}
        required = {key: size for key, size in sizes.items() if is_required(options, key)}
        return settings | ({"kv_connector_extra_config": extra | required} if required else {})

    blocks = config.offload.blocks and max(config.offload.blocks, max(TIER_BLOCKS))
    return _edited(replace(config, offload=replace(config.offload, blocks=blocks)), edit)


def with_options_scaled_from(old: Config, new: Config) -> Config:
    """An option in bytes or tokens stands for as many blocks as it did."""

    def edit(_: Role, settings: Settings) -> Settings:
        extra, before, after = _extra(settings), _sizes(old, settings), _sizes(new, settings)
        sizes = {key: type(extra[key])(extra[key] * after[key][0] / before[key][0]) for key in before}
        return settings | ({"kv_connector_extra_config": extra | sizes} if sizes else {})

    return _edited(new, edit)


def _sizes(config: Config, settings: Settings) -> dict[str, list[Any]]:
    """For each of its options that depends on the block size, the values that a hunt draws."""
    return {
        key: option.values(config)
        for key, option in harness_for(settings, config).options.items()
        if isinstance(option, Drawn) and callable(option.values)
        if isinstance(_extra(settings).get(key), int | float)
    }


def connector_options(config: Config, role: Role) -> dict[str, Any]:
    """Those that a role could do without."""
    settings = settings_for(config, role) or {}
    found = {key: value for key, value in (settings | _extra(settings)).items() if key not in _STRUCTURE}
    for each in leaves(settings):
        options = harness_for(each, config).options
        found |= _extra(each)
        found = {key: value for key, value in found.items() if not is_required(options, key)}
        if options_of(config).kv_transfer_config and each != _with_role(config, 0, role, each):
            found["kv_role"] = each.get("kv_role")
    return found


def _edited(config: Config, edit: Callable[[Role, Settings], Settings]) -> Config:
    given = options_of(config).kv_transfer_config
    edited = {
        role: chain([edit(role, each) for each in leaves(its)], its) or {} for role, its in given.items()
    }
    return with_options(config, kv_transfer_config=edited)


def _drawn(hands_off: bool, count: int, config: Config, release: int, rng: Random) -> list[Settings]:
    """Each less its `kv_role`."""
    harnesses = [
        each for each in shipped_harnesses() if each.hands_off == hands_off for _ in range(each.share)
    ]
    found: list[Settings] = []
    for harness in rng.sample(harnesses, len(harnesses)):
        if not harness.why_unavailable(release):
            extra = harness.draw(config, release, rng)
            settings: Settings = {"kv_connector": harness.serves[0]}
            settings |= {"kv_connector_extra_config": extra} if extra else {}
            runs = all(limit.repairs or not limit.broken(config) for limit in harness.limits(settings))
            if has_real_layers(config) and has_kind(config, "recurrent"):
                runs &= harness.suits_mamba(config)
            if runs and harness.suits_groups(config, settings):
                found.append(settings)
    return found[:count]


def _roles(settings: Settings, role: Role, config: Config) -> tuple[str, ...]:
    return harness_for(settings, config).kv_roles(role, _extra(settings))


def _extra(settings: Settings) -> Settings:
    extra: Settings = settings.get("kv_connector_extra_config", {})
    return extra


def plainer_connectors(config: Config) -> Iterator[Config]:
    options = options_of(config)
    given, roles = options.kv_transfer_config, set(config.workers.roles().values())

    def changed(settings: dict[Role, Settings], workers: Workers = config.workers) -> Config:
        return replace(config, workers=workers, vllm=replace(options, kv_transfer_config=settings))

    if set(given) - roles:
        yield changed({role: each for role, each in given.items() if role in roles})
    for role, settings in given.items():
        found = list(leaves(settings))
        stores = [each for each in found if not harness_for(each, config).hands_off]
        if role != "colocated" and (alone := chain(stores)) and len(stores) < len(found):
            yield changed({"colocated": alone}, Workers(colocated=1))
        for store in stores:
            if rest := chain([each for each in found if each is not store], settings):
                yield changed(given | {role: rest})
        if len(found) > 1:
            yield changed(given | {role: chain(found) or {}})
        for key in sorted(settings.keys() - set(_STRUCTURE)):
            yield changed(given | {role: {name: value for name, value in settings.items() if name != key}})
    yield _edited(config, partial(_with_role, config, 0))  # on every role at once, as with each option
    every = [each for settings in given.values() for each in leaves(settings)]
    for name, key in dict.fromkeys((each["kv_connector"], key) for each in every for key in _extra(each)):
        yield _edited(config, partial(_without_option, config, name, key))


def _with_role(config: Config, choice: int, role: Role, settings: Settings) -> Settings:
    """The first choice is the usual one. A user's own connector keeps the role that it was given."""
    shipped = "kv_connector_module_path" not in settings
    return settings | {"kv_role": _roles(settings, role, config)[choice]} if shipped else settings


def _without_option(config: Config, name: str, key: str, _: Role, settings: Settings) -> Settings:
    if settings["kv_connector"] != name or is_required(harness_for(settings, config).options, key):
        return settings
    extra = {other: value for other, value in _extra(settings).items() if other != key}
    plain = {other: value for other, value in settings.items() if other != "kv_connector_extra_config"}
    return plain | ({"kv_connector_extra_config": extra} if extra else {})
