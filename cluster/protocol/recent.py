"""A bounded memory of finished things, so that a late message can be traced while memory stays flat."""

from collections import OrderedDict
from typing import TypeVar

K = TypeVar("K")
V = TypeVar("V")

LIMIT = 4096


class Recent(OrderedDict[K, V]):
    """Keeps the entries that were put last."""

    def put(self, key: K, value: V) -> None:
        self[key] = value
        self.move_to_end(key)
        if len(self) > LIMIT:
            self.popitem(last=False)

    def may_have_dropped(self, key: K) -> bool:
        return len(self) == LIMIT and key not in self
