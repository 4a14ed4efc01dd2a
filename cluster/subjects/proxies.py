"""Settles how a config's proxy behaves, draws and shrinks that, and names the real proxies that do alike."""

from collections.abc import Iterator, Mapping
from random import Random
from typing import Any

from msgspec.structs import asdict, replace

from cluster.protocol.config import Config
from cluster.protocol.proxy import Proxy, ProxyName
from cluster.subjects.limits import Limit

RealProxies = Mapping[ProxyName, Proxy]
"""Those that serve one connector, each by how it differs from `careful`. `example` is among them."""

_CAREFUL = Proxy(dispatch="serial", ids="engine", repeats_ids=False, cancels=True, retry="decode")
_CAREFUL_SHARE = 0.3  # of a hunt's draws, so that what the real proxies cause does not hide the rest
_HABITS = {
    ("dispatch", "together"): "sends both legs at once",
    ("dispatch", "decode_first"): "sends both legs at once (decode's arrives first)",
    ("ids", "own"): "names the prefill request by its own id",
    ("repeats_ids", True): "passes on an `X-Request-Id` that several clients send",
    ("cancels", False): "never cancels a leg",
    ("retry", "both"): "retries both legs",
    ("retry", "both_same_id"): "retries both legs under the same id",
    ("retry", "none"): "does not retry",
}


def behaviour(proxy: Proxy, real: RealProxies) -> Proxy:
    """With every key set."""
    named = real.get(proxy.like or "example", Proxy())
    return replace(_CAREFUL, **_given(named) | _given(proxy) | {"retry": proxy.retries, "like": "careful"})


def known_proxy(real: RealProxies, serves: str) -> Limit:
    return Limit(
        f"proxy.like: with {serves} it must be one of {', '.join([*real, 'careful'])}",
        lambda config: config.proxy.like not in (None, "careful", *real),
    )


def drawn_proxy(real: RealProxies, rng: Random) -> Proxy:
    like = "careful" if rng.random() < _CAREFUL_SHARE else rng.choice(list(real))
    return _spelled_out(behaviour(Proxy(like=like), real))


def plainer_proxies(config: Config, real: RealProxies) -> Iterator[Config]:
    """What is left in a repro is what its finding needs of a proxy."""
    if config.workers.colocated:
        yield replace(config, proxy=Proxy())
        return
    proxy = _spelled_out(behaviour(config.proxy, real))
    yield replace(config, proxy=Proxy(like="careful"))
    for key in _habits(proxy):
        yield replace(config, proxy=replace(proxy, **{key: None}))
    if proxy.dispatch == "decode_first":
        yield replace(config, proxy=replace(proxy, dispatch="together"))


def who_can_cause(config: Config, real: RealProxies) -> str:
    """For a finding's note. It is empty if the run's proxy does nothing that a careful one would not."""
    return f"{_who_has_its_habits(config, real)} {_who_repeats_decode(config, real)}".strip()


def _who_repeats_decode(config: Config, real: RealProxies) -> str:
    is_retried = any(fault.kind == "retry" for fault in config.faults)
    if config.workers.colocated or not is_retried or config.proxy.retries != "decode":
        return ""
    smg = ", and smg does when decode's reply is lost" if "smg" in real else ""
    return f"The decode leg is sent again with its hand-off. A service mesh does so behind any proxy{smg}."


def _who_has_its_habits(config: Config, real: RealProxies) -> str:
    if not (habits := _habits_in_play(config, real)):
        return ""
    needed = {key: value for key, value in habits.items() if key != "repeats_ids"}  # that is up to clients
    if "dispatch" in needed:  # which leg arrives first is up to the network
        needed["dispatch"] = "together"
    names = [
        "the connector's example proxy" if name == "example" else name
        for name in real
        if needed.items() <= _habits(behaviour(Proxy(like=name), real)).items()
    ]
    return (
        f"In this run the proxy {' and '.join(_HABITS[each] for each in habits.items())}. "
        f"Real proxies that can do so: {', '.join(names) or 'none that kvrig knows'}."
    )


def habits_beyond_example(config: Config, real: RealProxies) -> list[str]:
    """In words: what the run's proxy does, and neither a careful one nor the engine's own example would."""
    usual = _habits(behaviour(Proxy(), real)).items()
    return [
        f"a proxy that {_HABITS[each]}" for each in _habits_in_play(config, real).items() if each not in usual
    ]


def _habits_in_play(config: Config, real: RealProxies) -> dict[str, Any]:
    habits = _habits(behaviour(config.proxy, real))
    retried = ("retry", "kill") if habits.get("retry") == "both_same_id" else ("retry",)
    if not any(fault.kind in retried for fault in config.faults):
        habits.pop("retry", None)
    return {} if config.workers.colocated else habits


def _given(proxy: Proxy) -> dict[str, Any]:
    return {key: value for key, value in asdict(proxy).items() if value is not None and key != "like"}


def _habits(proxy: Proxy) -> dict[str, Any]:
    return {key: value for key, value in _given(proxy).items() if value != getattr(_CAREFUL, key)}


def _spelled_out(proxy: Proxy) -> Proxy:
    return Proxy(like="careful", **_habits(proxy))
