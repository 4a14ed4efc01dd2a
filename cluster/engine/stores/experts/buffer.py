"""Gathers one run's rows into blocks."""

from cluster.engine.stores.experts.store import CaptureError


class RowBuffer:
    """Holds only what the store does not: the unfinished tail, and full blocks that have yet to leave."""

    def __init__(self, start: int, block_size: int, row_bytes: int) -> None:
        if start % block_size:
            raise CaptureError(
                f"a capture starts at position {start}, inside a block, with no rows behind it"
            )
        self.end = start
        self.blocks: dict[int, bytes] = {}  # by table entry
        self.tail = b""
        self._block_size = block_size
        self._row_bytes = row_bytes

    def append(self, start: int, rows: bytes) -> None:
        if start != self.end:
            problem = "leave a gap" if start > self.end else "overlap"
            raise CaptureError(f"rows from position {start} {problem}: those so far end at {self.end}")
        data, block_bytes = self.tail + rows, self._block_size * self._row_bytes
        whole = len(data) - len(data) % block_bytes
        for entry, offset in enumerate(range(0, whole, block_bytes), start // self._block_size):
            self.blocks[entry] = data[offset : offset + block_bytes]
        self.tail = data[whole:]
        self.end += len(rows) // self._row_bytes

    def get(self, entry: int) -> bytes | None:
        return self.tail if entry == self.end // self._block_size else self.blocks.get(entry)
