"""Each role's `kv_transfer_config`, and the harness of each connector in it."""

import pkgutil
from collections.abc import Iterator
from functools import cache
from importlib import import_module

from msgspec.structs import replace

from cluster.parts import load_object
from cluster.protocol.config import Config
from cluster.protocol.errors import InputError
from cluster.protocol.ids import Role
from cluster.protocol.proxy import Proxy
from cluster.standins.device.callers import importing_a_connector
from cluster.subjects.proxies import RealProxies, behaviour
from cluster.subjects.vllm import connectors
from cluster.subjects.vllm.connectors.harness import ShippedHarness, kv_role
from cluster.subjects.vllm.harness import Harness, Settings
from cluster.subjects.vllm.options import options_of
from cluster.subjects.vllm.real_model import offload_bytes


@cache
def shipped_harnesses() -> list[ShippedHarness]:
    for module in pkgutil.iter_modules(connectors.__path__):
        import_module(f"{connectors.__name__}.{module.name}")
    kinds = [kind for kind in _subclasses(ShippedHarness) if kind.__module__.startswith(connectors.__name__)]
    return [kind() for kind in sorted(kinds, key=lambda kind: kind.serves)]


def harness_for(settings: Settings, config: Config) -> ShippedHarness:
    """That of the nearest class that has one, with what the user's own overrides. Prepare vLLM first if the
    connector is not one of its own."""
    own = own_harness(config)  # first, since it may provide a module that the connector imports
    names = [settings.get("kv_connector", "")]
    is_known = any(names[0] in each.serves for each in shipped_harnesses())  # its package may be missing
    if (module := settings.get("kv_connector_module_path")) and not is_known:
        with importing_a_connector():
            connector = load_object("vllm.kv_transfer_config", f"{module}:{names[0]}")
        names = [kind.__name__ for kind in getattr(connector, "__mro__", ())]
    known = sorted(shipped_harnesses(), key=lambda each: -len(type(each).__mro__))  # a subclass is more exact
    fitting = (type(each) for name in names for each in known if name in each.serves and each.fits(settings))
    harness = next(fitting, ShippedHarness)()
    if own and set(own.serves) & set(names):
        harness.own = own()
        for name in "hands_off", "prefill_params", "decode_params":
            if getattr(own, name) is not getattr(Harness, name):
                setattr(harness, name, getattr(harness.own, name))
    return harness


def usual_name(settings: Settings) -> str:
    """One for each connector, whichever alias or mode picks it. This imports neither it nor vLLM."""
    name: str = settings.get("kv_connector", "")
    fitting = [each for each in shipped_harnesses() if name in each.serves and each.fits(settings)]
    return max(fitting, key=lambda each: len(type(each).__mro__)).serves[0] if fitting else name


def own_harness(config: Config) -> type[Harness] | None:
    if not (path := options_of(config).harness):
        return None
    with importing_a_connector():
        kind = load_object("vllm.harness", path)
    if not (isinstance(kind, type) and issubclass(kind, Harness)):
        raise InputError(f"vllm.harness: {path!r} is no subclass of {Harness.__module__}.Harness")
    return kind


def _subclasses(kind: type[ShippedHarness]) -> Iterator[type[ShippedHarness]]:
    for child in kind.__subclasses__():
        yield child
        yield from _subclasses(child)


def leaves(settings: Settings | None) -> Iterator[Settings]:
    """Its connectors, with each `MultiConnector` opened."""
    extra = (settings or {}).get("kv_connector_extra_config")
    if isinstance(extra, dict) and isinstance(extra.get("connectors"), list | tuple):
        for inner in extra["connectors"]:
            yield from leaves(inner)
    elif settings:
        yield settings


def connectors_of(config: Config) -> list[Settings]:
    """Of every role that has workers."""
    return [each for role in config.rank_counts for each in leaves(settings_for(config, role))]


def hand_off_connector(settings: Settings | None, config: Config) -> Settings:
    """The one whose proxy kvrig plays."""
    found = [each for each in leaves(settings) if harness_for(each, config).hands_off]
    return next(iter(found or leaves(settings)), {"kv_connector": ""})


def real_proxies(config: Config) -> RealProxies:
    """Those of its hand-off connector."""
    settings = hand_off_connector(settings_for(config, "prefill"), config)
    return harness_for(settings, config).proxies(settings)


def must_be_serial(config: Config) -> bool:
    """The prompt's routed experts come in the prefill leg's answer."""
    return config.runtime != "sim" or config.capture_experts


def proxy_of(config: Config) -> Proxy:
    """With every key set."""
    proxy = behaviour(config.proxy, real_proxies(config))
    return replace(proxy, dispatch="serial") if must_be_serial(config) else proxy


def chain(connectors: list[Settings], like: Settings | None = None) -> Settings | None:
    """`like` is a `MultiConnector` whose own settings stay."""
    if len(connectors) < 2:
        return connectors[0] if connectors else None
    outer = {"kv_connector": "MultiConnector", "kv_role": "kv_both"} | (like or {})
    extra = (like or {}).get("kv_connector_extra_config", {}) | {"connectors": connectors}
    return outer | {"kv_connector_extra_config": extra}


def settings_for(config: Config, role: Role) -> Settings | None:
    """As the config names it, or else what kvrig's own keys ask for."""
    options = options_of(config)
    if options.kv_transfer_config:
        return options.kv_transfer_config.get(role)
    found: list[Settings] = []
    if role != "colocated":
        found.append({"kv_connector": "NixlConnector", "kv_role": kv_role(role)})
    store: Settings = {"kv_role": "kv_both", "kv_connector_extra_config": dict(options.extra_config)}
    if options.connector:
        store["kv_connector_module_path"], store["kv_connector"] = options.connector.split(":")
    elif config.offload.blocks:
        store["kv_connector"], extra = "OffloadingConnector", store["kv_connector_extra_config"]
        extra["cpu_bytes_to_use"] = offload_bytes(config, config.offload.blocks)
        if config.offload.synchronous:
            extra["sync_load_budget_bytes"] = 1 << 62
    if "kv_connector" in store:
        found.insert(0 if config.offload.first else len(found), store)
    return chain(found)
