"""Takes the wall clock and the process's hash seed out of vLLM's decisions, so that a repro replays."""

import hashlib
from collections.abc import Callable
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.nixl import base_scheduler, pull_scheduler
from vllm.utils.hashing import sha256
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash

LEASE_S = 30  # vLLM's default, which it divides in whole seconds


class RequestId(str):
    """vLLM walks through sets of ids. A plain string's place in a set differs from process to process."""

    def __hash__(self) -> int:
        return int(self)


class LeaseClock:
    """Stands in for the `time` module. One `transfer.lease_s` of virtual time reads as vLLM's own lease."""

    def __init__(self) -> None:
        self._seconds = 0.0

    def set(self, now_ns: int, lease_ns: int) -> None:
        self._seconds = LEASE_S * (1 + now_ns / lease_ns)

    def perf_counter(self) -> float:
        return self._seconds


CLOCK = LeaseClock()
base_scheduler.time = pull_scheduler.time = CLOCK
init_none_hash(lambda seed: hashlib.sha256().digest())


def block_hasher(block_size: int) -> Callable[..., Any]:
    hasher: Callable[..., Any] = get_request_block_hasher(block_size, sha256)
    return hasher
