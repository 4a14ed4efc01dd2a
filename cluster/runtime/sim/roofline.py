"""A step's time under `cost.gpu`: the bytes it reads and the arithmetic it does, on a data sheet."""

from math import log, log2
from typing import NamedTuple

from cluster.protocol.cost import Parallelism
from cluster.protocol.gpus import Gpu
from cluster.protocol.shape import ModelShape, Weights


class Efficiencies(NamedTuple):
    """The first six are shares of the data sheet's figures."""

    memory: float
    expert_memory: float
    kv_memory: float
    matmul: float
    attention: float
    interconnect: float
    activation_passes: float  # how often a layer's small kernels read or write a token's hidden state
    routed_passes: float  # the same, for each copy of it that goes to an expert
    routing_evenness: float  # the shape of the gamma distribution of the experts' popularity
    layer_us: float  # a layer's small kernels
    routed_layer_us: float  # and those that route its tokens to experts
    collective_us: float  # for each doubling of the ranks
    network_us: float  # for a collective that leaves the node
    sequence_us: float  # sampling and bookkeeping, for each request in a step


FITTED = Efficiencies(
    memory=0.674, expert_memory=0.759, kv_memory=1.0, matmul=0.695, attention=0.286, interconnect=0.579,
    activation_passes=15.9, routed_passes=14.4, routing_evenness=2.15,
    layer_us=33.1, routed_layer_us=42.3, collective_us=6.34, network_us=29.1, sequence_us=24.5,
)  # fmt: skip
"""By `cluster.experiments.calibrate.efficiencies`."""


class Step(NamedTuple):
    """`all_tokens` go through the experts. The rest is the busiest rank's, under data-parallel attention."""

    all_tokens: float
    tokens: float
    sequences: float
    context: float  # cached tokens that decoding requests read, in the mean layer
    squares: float  # twice the pairs of tokens that prompts attend over, in the mean layer


class Roofline(NamedTuple):
    """What one rank of a worker has to do, in ms at the data sheet's speeds. The ranks work in step."""

    dense_read: float
    dense_per_token: float
    head_per_sequence: float
    experts_read: float
    experts_per_token: float
    routed_share: float  # of the experts, that one token chooses
    imbalance: float  # how far the busiest rank's experts are above the mean, if one token chose them
    kv_per_token: float
    state_per_sequence: float
    attention_per_pair: float
    activations_per_token: float
    routed_activations_per_token: float
    sent_per_token: float
    layers: int
    routed_layers: int
    collective_doublings: float
    network_collectives: int

    def step_ms(self, step: Step, reached: Efficiencies) -> float:
        """Arithmetic alone, so that the fit can pass arrays for numbers."""
        evenness = reached.routing_evenness
        chosen = 1 - (1 + step.all_tokens * self.routed_share / evenness) ** -evenness
        busiest = 1 + self.imbalance * (self.routed_share * (1 - chosen) / (chosen + 1e-9)) ** 0.5
        dense = _slower(
            self.dense_read / reached.memory,
            (step.tokens * self.dense_per_token + step.sequences * self.head_per_sequence) / reached.matmul,
        )
        experts = _slower(
            self.experts_read * chosen * busiest / reached.expert_memory,
            step.all_tokens * self.experts_per_token / reached.matmul,
        )
        cached = (
            step.context * self.kv_per_token + step.sequences * self.state_per_sequence
        ) / reached.kv_memory
        prompts = step.squares / 2 * self.attention_per_pair / reached.attention
        moved = step.tokens * (
            self.activations_per_token * reached.activation_passes
            + self.sent_per_token / reached.interconnect
        )
        moved += step.all_tokens * self.routed_activations_per_token * reached.routed_passes
        overhead_us = (
            self.layers * reached.layer_us
            + self.routed_layers * reached.routed_layer_us
            + self.collective_doublings * reached.collective_us
            + self.network_collectives * reached.network_us
            + step.sequences * reached.sequence_us
        )
        return dense + experts + cached + prompts + moved + overhead_us / 1e3


def _slower(reading: float, multiplying: float) -> float:
    """The slower of the two sets the pace, but near the ridge neither quite hides the other."""
    both: float = (reading**2 + multiplying**2) ** 0.5
    return both


def roofline_of(shape: ModelShape, gpu: Gpu, split: Parallelism) -> Roofline:
    ranks, attention_ranks = split.ranks, split.attention_ranks
    byte_ms = 1e-6 / gpu.memory_gb_s
    routed_share = shape.top_k / (shape.experts or 1)
    copies = shape.top_k / (ranks if split.expert_parallel else 1)  # of a token, that a rank's experts take
    collectives = 2 * (shape.routed_layers if split.data_parallel_attention else shape.layers)

    def multiply_ms(weights: Weights) -> float:
        return 2e-9 * weights.parameters / _tflops(gpu, weights, shape.eight_bit_math)

    kv_bytes = sum(layers.token_bytes_on_a_rank(attention_ranks) for layers in shape.attention)
    pair_flops = sum(layers.count * layers.pair_flops for layers in shape.attention)
    return Roofline(
        dense_read=(shape.dense.bytes + shape.head.bytes) / attention_ranks * byte_ms,
        dense_per_token=multiply_ms(shape.dense) / attention_ranks,
        head_per_sequence=multiply_ms(shape.head) / attention_ranks,
        experts_read=shape.routed.bytes / ranks * byte_ms,
        experts_per_token=multiply_ms(shape.routed) * routed_share / ranks,
        routed_share=routed_share,
        # The largest of n counts lies about sqrt(ln n) standard deviations above their mean.
        imbalance=(log(ranks) * ranks / shape.top_k) ** 0.5 if split.expert_parallel else 0,
        kv_per_token=kv_bytes * byte_ms,
        state_per_sequence=2 * shape.state_bytes / attention_ranks * byte_ms,
        attention_per_pair=pair_flops * 1e-9 / gpu.tflops / attention_ranks,
        activations_per_token=shape.layers * 2 * shape.hidden * byte_ms,
        routed_activations_per_token=shape.routed_layers * copies * 2 * shape.hidden * byte_ms,
        sent_per_token=collectives * 2 * shape.hidden * _sent_byte_ms(shape, gpu, split),
        layers=shape.layers,
        routed_layers=shape.routed_layers,
        collective_doublings=collectives * log2(ranks),
        network_collectives=collectives * (ranks > gpu.gpus_per_node),
    )


def _tflops(gpu: Gpu, weights: Weights, quantised_activations: bool) -> float:
    """At the precision that is nearest to the weights' mean, of those that the GPU multiplies in."""
    bits = 8 * weights.bytes / weights.parameters if quantised_activations and weights.parameters else 16
    return (bits < 6 and gpu.fp4_tflops) or (bits < 12 and gpu.fp8_tflops) or gpu.tflops


def _sent_byte_ms(shape: ModelShape, gpu: Gpu, split: Parallelism) -> float:
    """What one collective takes for each byte of the hidden states that a rank holds."""
    ranks, nodes = split.ranks, -(-split.ranks // gpu.gpus_per_node)
    inside = (1 - nodes / ranks) * 1e-6 / gpu.interconnect_gb_s
    across = (1 - 1 / nodes) * 1e-6 / gpu.network_gb_s
    if not split.data_parallel_attention:  # an all-reduce, in which a node's GPUs share what leaves it
        return 2 * (inside + across * nodes / ranks)
    if split.expert_parallel:  # an all-to-all, to the ranks that hold a token's experts
        return ranks * (1 - (1 - 1 / ranks) ** shape.top_k) * (inside + across)
    return ranks * inside + nodes * across  # an all-gather, since every rank holds a part of every expert
