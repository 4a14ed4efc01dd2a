"""kvrig's own engine as a subject."""

import pkgutil
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from cluster.engine.connector import Connector
from cluster.engine.kv.pool import Key, Pool
from cluster.engine.node import Node, RoleParts
from cluster.engine.sequence import Sequence, State
from cluster.engine.stores.experts.store import Writer
from cluster.engine.stores.offload import OffloadConnector
from cluster.parts import load_object, parts_for, replaced_part
from cluster.protocol.commands import Cached, Command, Evicted, Freed
from cluster.protocol.config import ENGINES_OWN_MODELS, Config
from cluster.protocol.errors import InputError
from cluster.protocol.ids import Address, Role
from cluster.protocol.layout import Layout
from cluster.protocol.subject import Contract, Subject, WorkerNode

_ROLES = {"prefill": "prefill:ROLE", "decode": "decode:ROLE", "colocated": "decode:ROLE"}


class BuiltinSubject(Subject):
    tenant_keys = ("cache_salt",)

    def contract(self, config: Config) -> Contract:
        return Contract(hands_off_prompts=not (config.offload.blocks and config.offload.first))

    def check(self, config: Config, layout: Layout) -> None:
        if config.model in ENGINES_OWN_MODELS:
            raise InputError(f"model: {config.model} needs a real engine; set `subject: vllm`")

    def build(self, config: Config, layout: Layout, me: Address, role: Role) -> WorkerNode:
        parts = parts_for(config)
        role_parts: RoleParts = pkgutil.resolve_name(_ROLES[role])
        writer = BackgroundWriter if config.runtime == "ray" else Writer
        node = parts[Node](config, layout, me, role_parts, parts, writer)
        if config.checks:
            watch_caches(node)
        return node

    def named_connectors(self, config: Config) -> list[str]:
        """A part in the place of a built-in connector that loads is counted under that one's name."""
        bases = [replaced_part(load_object("parts", path)) for path in config.parts]
        loaders = [
            base for base in bases if issubclass(base, Connector) and base.offer is not Connector.offer
        ]
        return [each.__name__ for each in dict.fromkeys([*parts_for(config).added(Connector), *loaders])]

    def narrate(self, node: Node) -> None:
        node.kv.pool.on_free = lambda block: node.out.emit(Freed((block,)))
        for pool in _caches(node):
            if isinstance(pool.cached, WatchedCache):
                pool.cached.tells_evictions = True

    def waits(self, node: Node) -> dict[int, str]:
        return {seq.request.id: _waits_for(node, seq) for seq in node.scheduler.live.values()}

    def held_blocks(self, node: Node) -> list[int]:
        return node.kv.pool.held()


def _waits_for(node: Node, seq: Sequence) -> str:
    pool = node.kv.pool
    if load := node.loads.active.get(seq.request.attempt):
        return f"the end of load {load.id}, by {load.connector}"
    if seq.state is State.RUNNING:
        return f"a step from token {seq.scheduled}, with {pool.free} of {pool.size} blocks free"
    if len(node.scheduler.running) + len(node.loads.active) >= node.config.engine.max_seqs:
        return "a place among engine.max_seqs"
    return f"admission, with {pool.free} of {pool.size} blocks free"


def _caches(node: Node) -> list[Pool]:
    return [
        node.kv.pool,
        *[each.tier for each in node.chain.connectors if isinstance(each, OffloadConnector)],
    ]


def watch_caches(node: Node) -> None:
    for pool in _caches(node):
        pool.cached = WatchedCache(node.out.emit, is_tier=pool is not node.kv.pool)


class WatchedCache(dict[Key, int]):
    """Shows the checkers each block that enters a cache, whichever code puts it there."""

    def __init__(self, emit: Callable[[Command], None], is_tier: bool) -> None:
        self.tells_evictions = False
        self._emit, self._is_tier = emit, is_tier

    def __setitem__(self, key: Key, block: int) -> None:
        super().__setitem__(key, block)
        self._emit(Cached(~block if self._is_tier else block))

    def __delitem__(self, key: Key) -> None:
        block = self.pop(key)
        if self.tells_evictions:
            self._emit(Evicted((~block if self._is_tier else block,)))


class BackgroundWriter(Writer):
    """Writes a live worker's routed experts into its store, on a thread of its own.

    The caller waits only when the queue is full. A failed write is raised by every later call.
    """

    def __init__(self, most_queued: int = 64) -> None:
        self._most_queued = most_queued
        self._thread = ThreadPoolExecutor(1, "experts-writer")
        self._queued: deque[Future[None]] = deque()

    def submit(self, write: Callable[[], None]) -> None:
        while self._queued and (self._queued[0].done() or len(self._queued) >= self._most_queued):
            self._finish_oldest()
        self._queued.append(self._thread.submit(write))

    def flush(self) -> None:
        while self._queued:
            self._finish_oldest()

    def _finish_oldest(self) -> None:
        self._queued[0].result()
        self._queued.popleft()
