"""Where a KV cache lies in memory."""

from typing import NamedTuple


class Region(NamedTuple):
    """One piece of each of a pool's pages, such as one layer's."""

    address: int
    stride_bytes: int
    page_bytes: int
    pages: int
    layer: int
    first_block: int = 0  # for an engine that has several pools, each with its own page numbers
    rank: int = 0

    def page(self, number: int) -> range:
        start = self.address + number * self.stride_bytes
        return range(start, start + self.page_bytes)
