"""Tells a connector's code, which is told that it has CUDA, from its engine's, which runs on a CPU."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from cluster.standins.world import current

# By the longest name that fits. A module that none fits is a connector's, or a library of its own.
_IS_A_CONNECTORS = {
    **dict.fromkeys(["cluster", "torch", "transformers", "triton", "vllm", "xgrammar"], False),
    "cluster.subjects.vllm.real": True,
    "vllm.config.kv_transfer": True,
    "vllm.distributed.kv_transfer": True,
    "vllm.utils.host_memory": True,
    "vllm.v1.kv_offload.fs": True,
    "vllm.v1.simple_kv_offload": True,
    "lmcache": False,  # its multi-process mode has a path for a CPU, and CUDA's needs handles from the driver
    "lmcache.inprocess": True,
}
_IMPORTING: list[bool] = []


@contextmanager
def importing_a_connector() -> Iterator[None]:
    """It may choose its device now, though no worker runs yet."""
    _IMPORTING.append(True)
    try:
        yield
    finally:
        _IMPORTING.pop()


def a_connector_asks() -> bool:
    """Of the function that calls this one."""
    names = sys._getframe(2).f_globals
    # In an exported test, kvrig's own code is in this very module.
    return (
        names is not globals()
        and _is_a_connectors(names.get("__name__", ""))
        and bool(current() is not None or _IMPORTING)
    )


@cache
def _is_a_connectors(module: str) -> bool:
    if not module or module in _IS_A_CONNECTORS:
        return _IS_A_CONNECTORS.get(module, True)
    return _is_a_connectors(module.rpartition(".")[0])


class ToConnectors:
    """An attribute of a class that has another value when a connector reads it."""

    def __init__(self, kind: type, name: str, value: object) -> None:
        self._kind, self._name, self._value = kind, name, value
        self._own = vars(kind).get(name, self)

    def __get__(self, instance: Any, kind: type) -> Any:
        if a_connector_asks():
            return self._value
        if instance is not None and self._name in vars(instance):
            return vars(instance)[self._name]
        own: Any = self._own
        if own is self:
            return getattr(super(self._kind, kind if instance is None else instance), self._name)
        return own.__get__(instance, kind) if hasattr(own, "__get__") else own

    def __set__(self, instance: Any, value: object) -> None:
        vars(instance)[self._name] = value

    def __delete__(self, instance: Any) -> None:
        del vars(instance)[self._name]


def tell_connectors(kind: type, **values: object) -> None:
    for name, value in values.items():
        setattr(kind, name, ToConnectors(kind, name, value))
