"""A real model's size: what its KV weighs, and the weights that a step reads and multiplies."""

from msgspec import Struct


class AttentionLayers(Struct, frozen=True, kw_only=True):
    """Layers that keep the same KV for each token."""

    count: int
    window: int  # 0 where they keep every token
    kv_heads: int  # ranks divide these; a latent is one head, so every rank holds all of it
    head_bytes: int  # one token's key and value, in one head of one layer
    pair_flops: int  # for one query token to attend to one other, in one layer
    latent: bool = False  # multi-head latent attention

    @property
    def token_bytes(self) -> int:
        return self.count * self.kv_heads * self.head_bytes

    def token_bytes_on_a_rank(self, ranks: int) -> int:
        return self.count * -(-self.kv_heads // ranks) * self.head_bytes


class Weights(Struct, frozen=True):
    parameters: int = 0
    bytes: int = 0


class ModelShape(Struct, frozen=True, kw_only=True):
    layers: int
    hidden: int
    heads: int
    vocab_size: int
    max_context: int
    attention: tuple[AttentionLayers, ...]
    state_bytes: int  # of one request, in all recurrent layers
    dense: Weights  # what every token goes through, except for the head
    head: Weights
    embedding: Weights  # nothing if it is tied to the head
    routed: Weights  # all the routed experts
    routed_layers: int
    experts: int
    top_k: int
    eight_bit_math: bool  # activations are quantised too, in most of a token's work
    unknown_keys: tuple[str, ...] = ()  # of the config: they look like sizes, and were not used
    unknown_modules: tuple[str, ...] = ()  # the quantisation names them, and they match no weight

    @property
    def kv_bytes_per_token(self) -> int:
        """In every attention layer. One with a window gives its share back later."""
        return sum(layers.token_bytes for layers in self.attention)

    @property
    def weights(self) -> Weights:
        parts = self.dense, self.head, self.embedding, self.routed
        return Weights(sum(part.parameters for part in parts), sum(part.bytes for part in parts))
