"""Follows the copies within one worker: whose KV each reads, and what it is for."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Literal

from cluster.protocol.commands import Chunk
from cluster.protocol.outbox import Outbox
from cluster.standins.world import this_thread
from cluster.subjects.hosted.lanes import Job
from cluster.subjects.sglang.frontend import RoutedRequest

Purpose = Literal["host tier", "backup"]


class LocalCopies:
    def __init__(self, out: Outbox, page_size: int) -> None:
        self.writers: dict[int, RoutedRequest] = {}  # by block: whose step wrote what it holds
        self._out, self._size = out, page_size
        self._purposes = defaultdict[int, set[Purpose]](set)  # by thread: of the copies that it now issues

    def computes(self, routed: RoutedRequest, chunk: Chunk, kept: list[int]) -> None:
        """The checks count a request's tokens anew each time that it is admitted."""
        if chunk.context is not None:
            routed.places.clear()
        request, end = routed.request, chunk.start + len(kept)
        # An overlapped step computes the last token too, and SGLang caches it. `publish` never counts it.
        outputs = end - len(request.prompt)
        past_its_end = outputs >= request.max_tokens or (
            outputs > 0 and any(token in request.stop_tokens for token in kept[-outputs:])
        )
        for group, table in enumerate(chunk.tables):
            for entry in range(chunk.start // self._size, -(-end // self._size)):
                self.overwritten([table[entry]])
                self.writers[table[entry]] = routed
                routed.places |= {} if past_its_end else {table[entry]: (group, entry)}

    def overwritten(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            if writer := self.writers.pop(block, None):
                writer.places.pop(block, None)

    @contextmanager
    def issuing(self, purpose: Purpose) -> Iterator[None]:
        purposes = self._purposes[this_thread().ident]
        purposes.add(purpose)
        try:
            yield
        finally:
            purposes.remove(purpose)

    def issued(self, job: Job) -> None:
        """Only the cache takes the pages that it stores for full ones. A backup has a request's last too."""
        purposes = self._purposes[this_thread().ident]
        job.whole_blocks = purposes == {"host tier"}
        if "host tier" in purposes:
            self._out.counters["stores.hicache" if job.target.tier == "host" else "loads.hicache"] += 1
