"""How a model's KV is laid out: its groups, and the facts about it that need no weights."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from cluster.protocol.shape import ModelShape

GroupKind = Literal["full", "window", "private_window", "ring", "recurrent"]

Table = tuple[int, ...]
"""A request's blocks in one group. Entry i holds positions from i * block_size; a ring keeps position p
in slot p % (len(table) * block_size) instead. In a recurrent group, entry i holds the state after the
last of its positions that is computed: the running state, and once the block is full, a snapshot."""

NO_BLOCK = -1
"""A table entry below the window: its block was given back, or never held."""


class Group(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """Layers that share a block table. With a window, position p attends to p - window + 1 ... p."""

    kind: GroupKind
    window: Annotated[int, Meta(ge=0)] = 0

    @property
    def cacheable(self) -> bool:
        return self.kind in ("full", "window", "recurrent")


class Layout(Struct, frozen=True, kw_only=True):
    """What the engine knows of a model. Only a real engine's own has several groups of one kind."""

    groups: tuple[Group, ...]
    block_size: int
    page_bytes: int  # one block of any group, with its tags wherever those take room
    slices: int = 1  # of the KV heads: see `ranks`. Each has an equal part of `page_bytes`
    vocab_size: int
    max_context: int
    eos_tokens: tuple[int, ...] = ()
    expert_shape: tuple[int, int] | None = None  # (routed layers, top-k); None for a dense model
    num_experts: int = 0
    partial_hits: bool = False  # whether a hit may end inside a block, and so a store keep part of one
    latent: bool = False  # whether it has MLA layers
    shape: ModelShape | None = None  # of a real model in the simulator

    @property
    def has_state(self) -> bool:
        return any(group.kind == "recurrent" for group in self.groups)

    @property
    def row_bytes(self) -> int:
        """The size of one token's routed experts, as int16."""
        layers, top_k = self.expert_shape or (0, 0)
        return 2 * layers * top_k

    @property
    def replay_tokens(self) -> int:
        """How many tokens before a hit's end rebuild the private groups exactly."""
        return sum(group.window for group in self.groups if not group.cacheable)
