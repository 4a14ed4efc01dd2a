"""Chooses a worker for a request: the least loaded, after crediting the prefix that each already holds."""

from collections import OrderedDict
from collections.abc import Sequence

from cluster.protocol.config import Config


class Router:
    """Serves one role. It knows what it sent where, not what was evicted, so a hit is only likely."""

    def __init__(self, config: Config, workers: list[str]) -> None:
        self.workers = workers
        self.load = dict.fromkeys(workers, 0)  # tokens of each one's open requests, kept by the driver
        self._block_size = config.engine.block_size
        self._remembers = (config.engine.prefix_cache or config.offload.blocks) and len(workers) > 1
        self._capacity = (config.engine.blocks + config.offload.blocks) * len(workers)
        self._holders: OrderedDict[int, frozenset[str]] = OrderedDict()  # by prefix hash
        self._turns = 0
        self._last_turn = dict.fromkeys(workers, 0)

    def choose(self, prompt: Sequence[int], up: list[str]) -> str:
        """One of `up`, which is never empty."""
        hashes = self._hashes(prompt) if self._remembers else []
        hits: dict[str, int] = {}
        for blocks in range(len(hashes), 0, -1):
            for worker in self._holders.get(hashes[blocks - 1], ()):
                hits.setdefault(worker, blocks * self._block_size)
        chosen = min(
            up, key=lambda worker: (self.load[worker] - hits.get(worker, 0), self._last_turn[worker])
        )
        self._turns = self._last_turn[chosen] = self._turns + 1
        alone = frozenset([chosen])
        for prefix in reversed(hashes):
            holders = self._holders.pop(prefix, None)
            self._holders[prefix] = holders | alone if holders else alone
        while len(self._holders) > self._capacity:
            self._holders.popitem(last=False)
        return chosen

    def _hashes(self, prompt: Sequence[int]) -> list[int]:
        hashes, prefix, size = [], 0, self._block_size
        for end in range(size, len(prompt) + 1, size):
            prefix = hash((prefix, *prompt[end - size : end]))
            hashes.append(prefix)
        return hashes
