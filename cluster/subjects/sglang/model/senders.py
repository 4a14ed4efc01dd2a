"""Follows which request each of SGLang's transfer threads is sending."""

from collections.abc import Callable
from typing import Any

from cluster.standins.world import this_thread


class SendingRooms(dict[int, int | None]):
    """By thread."""


def sending_room() -> int | None:
    """The bootstrap room of the chunk that the calling thread took last."""
    return _rooms().get(this_thread().ident)


def _rooms() -> SendingRooms:
    return this_thread().process.world.shared(SendingRooms)


def take_chunk(real: Any, queue: Any) -> Any:
    chunk = real(queue)
    _rooms()[this_thread().ident] = chunk and chunk.room
    return chunk


def hand_to_pool(real: Any, pool: Any, task: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    """Between unequal ranks, Mooncake's backend sends each layer from a thread of a pool."""
    room = sending_room()

    def for_that_room() -> Any:
        _rooms()[this_thread().ident] = room
        return task(*arguments, **keywords)

    return real(pool, for_that_room)
