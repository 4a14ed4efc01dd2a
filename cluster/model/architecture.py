"""The shape of a transformer, as plain data that every supported family is reduced to."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from cluster.protocol.config import Positive
from cluster.protocol.layout import Group


class Rope(Struct, frozen=True, kw_only=True):
    """Rotary positions. The names are those of a checkpoint's `rope_parameters`."""

    rope_type: Literal["default", "linear", "llama3", "yarn"] = "default"
    rope_theta: Annotated[float, Meta(gt=1)] = 10_000.0
    factor: Positive = 1.0
    original_max_position_embeddings: Annotated[int, Meta(ge=1)] = 1
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    beta_fast: Positive = 32.0
    beta_slow: Positive = 1.0
    truncate: bool = True
    attention_factor: float | None = None
    mscale: float = 0.0
    mscale_all_dim: float = 0.0


class Routing(Struct, frozen=True, kw_only=True):
    """Which layers are mixtures of experts, and how a token chooses among them."""

    layers: tuple[int, ...]
    experts: int
    top_k: int
    width: int
    renormalize: bool = True  # the chosen experts' weights sum to one


class Architecture(Struct, frozen=True, kw_only=True):
    """A pre-norm decoder with grouped-query attention and gated SiLU feed-forward layers."""

    groups: tuple[Group, ...]
    layer_groups: tuple[int, ...]  # each layer's index in `groups`; layers of private groups come first
    vocab_size: int
    max_context: int
    hidden: int
    width: int  # of a dense feed-forward layer
    heads: int
    kv_heads: int
    head_dim: int
    attention_scale: float
    norm_eps: float = 1e-6
    rope: Rope = Rope()
    routing: Routing | None = None
    qk_norm: bool = False
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    tied_embeddings: bool = False
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_scale: float = 1.0

    @property
    def tiles_per_page(self) -> int:
        """A tile is one block of one head's keys or values in one layer. The last tile holds the tags."""
        deepest = max(map(self.layer_groups.count, range(len(self.groups))))
        return deepest * 2 * self.kv_heads + 1
