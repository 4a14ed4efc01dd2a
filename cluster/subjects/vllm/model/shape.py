"""The size of the tag model's KV. Two layers and two heads are enough to show one taken for another."""

from cluster.protocol.ranks import slices_held

LAYERS_PER_GROUP = 2
KV_HEADS = 2
HEAD_SIZE = 8
STATE_HEADS = 4  # of a Mamba layer, each a group of its own
STATE_SIZE = 2
NULL_BLOCK = 0  # vLLM's stand-in for a block that a window has given back


def heads_held(rank: int, ranks: int) -> range:
    return slices_held(rank, ranks, KV_HEADS)


def page_bytes(block_size: int) -> int:
    """Of one block of the plainest tag model, with K and V of every layer in a 16-bit type."""
    return LAYERS_PER_GROUP * KV_HEADS * block_size * 2 * HEAD_SIZE * 2
