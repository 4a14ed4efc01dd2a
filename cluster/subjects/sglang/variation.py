"""How a hunt draws SGLang's options, and how the shrinker takes them away."""

from collections.abc import Iterator
from random import Random
from typing import Any

from msgspec.structs import replace

from cluster.protocol.config import Config
from cluster.protocol.ids import Role
from cluster.subjects.sglang.option_list import OPTIONS, Option, Scope, SetUp
from cluster.subjects.sglang.options import options_of


def draw(config: Config, rng: Random) -> Config:
    """Each scenario leaves a different share of the options alone. What the config sets stays."""
    share = rng.choice([0.1, 0.3, 0.3, 0.5])
    pinned = config
    for option, scope in _places(config):
        value, wanted = rng.choice(option.values), rng.random() < share
        if wanted and not _is_set(pinned, option, scope) and _applies(config, option, scope):
            config = _with(config, option.name, scope, value)
    return _without_idle(config)


def plainer(config: Config) -> Iterator[Config]:
    """With all of its options left out, then each in turn."""
    options = options_of(config)
    yield replace(config, sglang=type(options)(allow_untested=options.allow_untested))
    for section in options.args, options.env:
        for scope in section.__struct_fields__:
            for name in getattr(section, scope):
                yield _without_idle(_with(config, name, scope, None))


def without_option(config: Config, name: str) -> Config:
    for scope in options_of(config).args.__struct_fields__:
        config = _with(config, name, scope, None)
    return config


def _without_idle(config: Config) -> Config:
    """Drops the options that have lost what they depend on."""
    for option, scope in _places(config):
        value = getattr(getattr(options_of(config), _section(option.name)), scope).get(option.name)
        if value in option.values and not _applies(config, option, scope):
            config = _with(config, option.name, scope, None)
    return config


def _roles(config: Config, scope: Scope) -> list[Role]:
    return [role for role in dict.fromkeys(config.workers.roles().values()) if scope in (role, "all")]


def _places(config: Config) -> list[tuple[Option, Scope]]:
    scopes = {"all", *config.workers.roles().values()}
    return [(option, scope) for option in OPTIONS for scope in option.scopes if scope in scopes]


def _applies(config: Config, option: Option, scope: Scope) -> bool:
    return all(option.applies(SetUp(config, role)) for role in _roles(config, scope))


def _section(name: str) -> str:
    return "env" if name.isupper() else "args"


def _is_set(config: Config, option: Option, scope: Scope) -> bool:
    section = getattr(options_of(config), _section(option.name))
    return any(option.name in section.of(role) for role in _roles(config, scope))


def _with(config: Config, name: str, scope: str, value: Any) -> Config:
    """None unsets it."""
    options = options_of(config)
    section = getattr(options, _section(name))
    settings = {key: old for key, old in getattr(section, scope).items() if key != name}
    settings |= {} if value is None else {name: value}
    return replace(config, sglang=replace(options, **{_section(name): replace(section, **{scope: settings})}))
