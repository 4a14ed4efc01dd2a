"""Decode context parallelism deals a block's tokens out among some ranks. To the checks it is one block."""

from typing import Any, NamedTuple

import numpy as np


class Dealing(NamedTuple):
    """A slot of the whole block, and the same one in the shard that holds it."""

    block_size: int  # in one shard
    shards: int
    interleave: int  # tokens in a row that go to one shard

    def split(self, slots: Any) -> tuple[Any, Any]:
        """Each one's shard, and its slot there."""
        blocks, offsets = np.divmod(slots, self.block_size * self.shards)
        turns, within = np.divmod(offsets, self.interleave)
        rounds, shards = np.divmod(turns, self.shards)
        return shards, blocks * self.block_size + rounds * self.interleave + within

    def join(self, shard: int, slots: Any) -> Any:
        """A slot below zero is that of a token which the shard leaves out, and stays so."""
        blocks, offsets = np.divmod(slots, self.block_size)
        rounds, within = np.divmod(offsets, self.interleave)
        whole = blocks * self.block_size * self.shards + (rounds * self.shards + shard) * self.interleave
        return np.where(slots < 0, -1, whole + within)


def dealing_of(runner: Any) -> Dealing:
    parallel = runner.vllm_config.parallel_config
    size = runner.vllm_config.cache_config.block_size
    return Dealing(size, parallel.decode_context_parallel_size, parallel.cp_kv_cache_interleave_size)
