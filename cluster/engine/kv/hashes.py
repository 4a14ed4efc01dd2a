"""Prefix hashes: a block's hash stands for every token up to its end."""

from cluster.engine.sequence import Sequence


def extend_hashes(seq: Sequence, block_size: int) -> None:
    """Hash its full blocks of known tokens. The chain starts from the cache generation, so no hash made
    after a reset matches one from before."""
    hashes, tokens = seq.hashes, seq.tokens
    parent = hashes[-1] if hashes else seq.generation
    for start in range(len(hashes) * block_size, len(tokens) - block_size + 1, block_size):
        parent = hash((parent, *tokens[start : start + block_size]))  # the same in every process, for ints
        hashes.append(parent)
