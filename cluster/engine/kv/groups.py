"""One manager per group kind: which table entries a request needs, and how long a hit can be."""

from collections.abc import Container

from cluster.engine.kv.pool import Key
from cluster.protocol.capacity import ring_blocks
from cluster.protocol.config import Engine
from cluster.protocol.layout import Group


class Manager:
    """Keeps every token. The other kinds keep less."""

    def __init__(self, number: int, group: Group, engine: Engine) -> None:
        self.number = number
        self.group = group
        self.block_size = engine.block_size

    def needed(self, start: int, end: int) -> range:
        """The table entries that hold the KV to continue from `start`, and room up to `end`."""
        return range(-(-end // self.block_size))

    def longest_hit(self, cached: Container[Key], hashes: list[int], have: int, limit: int) -> int:
        """The most blocks, from `have` up to `limit`, after which this group can continue."""
        for index in range(have, limit):
            if (self.number, hashes[index]) not in cached:
                return index
        return limit


class WindowManager(Manager):
    """Keeps the last window of tokens, whether it is shared or private."""

    def needed(self, start: int, end: int) -> range:
        return range(max(0, start - self.group.window + 1) // self.block_size, -(-end // self.block_size))

    def next_trim(self, position: int) -> int:
        """The first later position that needs one block fewer."""
        return (self.needed(position, position).start + 1) * self.block_size + self.group.window - 1

    def longest_hit(self, cached: Container[Key], hashes: list[int], have: int, limit: int) -> int:
        for index in reversed(range(have, limit)):
            if index < self.needed(limit * self.block_size, 0).start:
                break
            if (self.number, hashes[index]) not in cached:
                limit = index
        return limit


class RingManager(Manager):
    """Keeps fixed blocks from table index 0, wherever the request has got to."""

    def __init__(self, number: int, group: Group, engine: Engine) -> None:
        super().__init__(number, group, engine)
        self._entries = range(ring_blocks(group, engine))

    def needed(self, start: int, end: int) -> range:
        return self._entries


MANAGERS = {"full": Manager, "window": WindowManager, "private_window": WindowManager, "ring": RingManager}
