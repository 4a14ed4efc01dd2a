"""The fast model: one batched pass over every token of a step."""

from collections.abc import Sequence
from ctypes import CDLL

import torch
from torch import Tensor
from torch.nn import functional

from cluster.model import rope
from cluster.model.attention import GroupAttention, select
from cluster.model.compiled import CompiledAttention
from cluster.model.feed_forward import FeedForward, Mixture
from cluster.model.linear import Linear, Norm, fuse
from cluster.model.pages import Pages, indices
from cluster.model.plan import Span, ranges
from cluster.model.weights import LayerWeights, Projection, Weights


class Layer:
    def __init__(self, weights: LayerWeights, pages: Pages, index: int, like: Tensor) -> None:
        shape = self._shape = pages.shape
        self.group = shape.layer_groups[index]
        self.cache = pages.layer(shape.layer_groups[:index].count(self.group))
        self._attention_norm = Norm(weights.attention_norm, shape.norm_eps, like)
        self._feed_norm = Norm(weights.feed_norm, shape.norm_eps, like)
        self._qk_norm = None
        if weights.qk_norms:
            query, key = (self._paired(norm) for norm in weights.qk_norms)
            self._qk_norm = torch.stack([query] * shape.heads + [key] * shape.kv_heads).to(like)
        query_key = fuse(weights.query, weights.key)
        bias = None if query_key.bias is None else self._paired(query_key.bias)
        qkv = fuse(Projection(self._paired(query_key.weight), bias), weights.value)
        self._qkv = Linear(qkv, like, self._attention_norm.gain)
        self._out = Linear(weights.out, like, scale=shape.residual_scale)
        gain = self._feed_norm.gain
        feeds = [FeedForward(feed, like, gain, shape.residual_scale) for feed in weights.feeds]
        self._feed: FeedForward | Mixture = feeds[0]
        if shape.routing and weights.router is not None:
            self._feed = Mixture(weights.router * gain, feeds, shape.routing, like)

    def project(self, hidden: Tensor, turns: Tensor) -> Sequence[Tensor]:
        """Queries, keys and values, each [token, head, dimension]."""
        shape = self._shape
        heads = self._qkv(self._attention_norm(hidden)).view(len(hidden), -1, shape.head_dim)
        query_key, values = heads.split_with_sizes((shape.heads + shape.kv_heads, shape.kv_heads), dim=1)
        if self._qk_norm is not None:
            query_key = functional.rms_norm(query_key, (shape.head_dim,), eps=shape.norm_eps) * self._qk_norm
        query_key = query_key.float()
        query_key.view(torch.complex64).mul_(turns)
        return *query_key.to(hidden.dtype).split_with_sizes((shape.heads, shape.kv_heads), dim=1), values

    def finish(self, hidden: Tensor, mixed: Tensor) -> Tensor | None:
        """Add the attention's and the feed-forward's output to `hidden`. Returns the experts chosen."""
        hidden += self._out(mixed.flatten(1))
        normed = self._feed_norm(hidden)
        if isinstance(self._feed, FeedForward):
            hidden += self._feed(normed)
            return None
        output, chosen = self._feed(normed)
        hidden += output
        return chosen

    def _paired(self, rows: Tensor) -> Tensor:
        """Checkpoints turn dimension i of a head with i + half. As neighbours, they are a complex number."""
        return torch.unflatten(rows, 0, (-1, 2, self._shape.head_dim // 2)).transpose(1, 2).flatten(0, 2)


class Transformer:
    def __init__(self, weights: Weights, pages: Pages, kernel: CDLL | None) -> None:
        shape = pages.shape
        like = torch.empty(0, dtype=pages.dtype, device=pages.device)
        self._pages, self._kernel = pages, kernel
        self._embedding = weights.embedding.to(pages.device)
        self._layers = [Layer(layer, pages, index, like) for index, layer in enumerate(weights.layers)]
        self._final_norm = Norm(weights.final_norm, shape.norm_eps, like)
        self._head = Linear(Projection(weights.head), like, self._final_norm.gain, shape.logit_scale)
        self._frequencies = rope.frequencies(shape.rope, shape.head_dim).to(pages.device)
        self._amplitude = like.new_tensor(rope.amplitude(shape.rope), dtype=torch.float32)

    def run(self, spans: Sequence[Span], wanted: Sequence[Span], replay: bool) -> tuple[Tensor, list[Tensor]]:
        """Write every token's KV. `wanted` is `spans` with only the queries whose output is needed.

        Returns those queries' hidden states, and each routed layer's choices: for every token, except
        that the model's last layer has them only for the queries. A replay runs the private layers alone.
        """
        pages, groups = self._pages, self._pages.shape.groups
        *layers, last = [layer for layer in self._layers if not (replay and groups[layer.group].cacheable)]
        plans = {group: self._plan(group, spans, replay) for group in {layer.group for layer in layers}}
        hidden, turns = self._embed(spans)
        choices = []
        for layer in layers:
            mixed = plans[layer.group](layer.cache, *layer.project(hidden, turns))
            choices.append(layer.finish(hidden, mixed))

        # Nothing reads the last layer's output but sampling.
        if wanted != spans or last.group not in plans:
            plans[last.group] = self._plan(last.group, wanted, replay)
        firsts = [span.row + span.end - span.start - span.queries for span in wanted]
        rows = select(ranges(firsts, [span.queries for span in wanted]), pages.device)
        queries, keys, values = last.project(hidden, turns)
        mixed = plans[last.group](last.cache, queries[rows], keys, values)
        hidden = hidden[rows]
        if len(hidden):
            choices.append(last.finish(hidden, mixed))
        return hidden, [chosen for chosen in choices if chosen is not None]

    def logits(self, hidden: Tensor) -> Tensor:
        return self._head(self._final_norm(hidden)).float()

    def _plan(self, group: int, spans: Sequence[Span], replay: bool) -> GroupAttention | CompiledAttention:
        if self._kernel and not replay and self._pages.shape.groups[group].kind != "ring":
            return CompiledAttention(self._kernel, self._pages, group, spans)
        return GroupAttention(self._pages, group, spans, replay)

    def _embed(self, spans: Sequence[Span]) -> tuple[Tensor, Tensor]:
        """Each token's first hidden state, and the complex factors that turn its queries and keys."""
        pages = self._pages
        tokens = [token for span in spans for token in span.piece.tokens[span.start : span.end]]
        hidden = self._embedding[indices(tokens, pages.device)].to(pages.dtype) * pages.shape.embedding_scale
        positions = ranges([span.start for span in spans], [span.end - span.start for span in spans])
        angles = indices(positions, pages.device)[:, None, None] * self._frequencies
        return hidden, torch.polar(self._amplitude, angles)
