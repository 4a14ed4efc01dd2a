"""A layout whose routed-experts row is two numbers, and rows that spell out where they belong."""

import numpy as np

from cluster.protocol.layout import Group, Layout


def moe_layout(block_size=4, group=None):
    return Layout(
        groups=(group or Group("full"),),
        block_size=block_size,
        page_bytes=64,
        vocab_size=1000,
        max_context=1000,
        expert_shape=(1, 2),
        num_experts=1000,
    )


def row_array(positions):
    return np.array([[[position, position + 1]] for position in positions], np.int16).reshape(-1, 1, 2)


def rows(start, end):
    return row_array(range(start, end)).tobytes()
