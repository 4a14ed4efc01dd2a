"""Decides which faults each request carries."""

import hashlib

from cluster.protocol.config import Config
from cluster.protocol.faults import Fault


def draw(*key: object) -> float:
    """A number in [0, 1) that depends on the key alone, so adding a fault or request moves no other."""
    digest = hashlib.blake2b(repr(key).encode(), digest_size=8).digest()
    return (int.from_bytes(digest) >> 11) / 2**53


def faults_for(config: Config, request: int, index: int) -> tuple[tuple[int, Fault], ...]:
    return tuple(
        (number, fault)
        for number, fault in enumerate(config.faults)
        if fault.request in (None, index)
        and (fault.rate is None or draw(config.seed, number, request) < fault.rate)
    )
