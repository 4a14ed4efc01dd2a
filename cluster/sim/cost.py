"""How long each operation takes in virtual time."""

from collections.abc import Sequence

from cluster.protocol.commands import Chunk
from cluster.protocol.cost import Cost
from cluster.protocol.layout import Layout

_ZERO_BYTES_PER_NS = 1000  # a memset at device-memory speed


class CostModel:
    def __init__(self, cost: Cost, layout: Layout) -> None:
        self._cost = cost
        self._page_bytes = layout.page_bytes
        self.latency_ns = round(cost.latency_ms * 1e6)

    def forward_ns(self, chunks: Sequence[Chunk]) -> int:
        """A step pays one fixed part. A chunk pays its share of its prompt's square, so chunks add up."""
        prompt_tokens = squares = context = batch = 0
        for chunk in chunks:
            start, count = chunk.start, len(chunk.tokens)
            if count - chunk.drafts == 1 and start >= len(chunk.request.prompt):
                context += start
                batch += count
            else:
                prompt_tokens += count
                squares += (start + count) ** 2 - start**2
        prefill, decode = self._cost.prefill_ms, self._cost.decode_ms
        fixed = max(prefill[0] if prompt_tokens else 0, decode[0] if batch else 0)
        ms = (
            fixed
            + prefill[1] * prompt_tokens
            + prefill[2] * squares
            + decode[1] * context
            + decode[2] * batch
        )
        return round(ms * 1e6)

    def copy_ns(self, pages: int) -> int:
        return round(pages * self._page_bytes * 8 / self._cost.link_gbps)

    def zero_ns(self, pages: int) -> int:
        return pages * self._page_bytes // _ZERO_BYTES_PER_NS
