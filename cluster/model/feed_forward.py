"""Matrix products with packed weights, and the dense and routed feed-forward layers made of them."""

import torch
from torch import Tensor
from torch.nn import functional

from cluster.model.architecture import Routing
from cluster.model.weights import FeedForwardWeights, Projection

_PACK_FROM = 1 << 16  # weights; below this, calling oneDNN costs more than the product


class Linear:
    """On a CPU the weight is packed once into oneDNN's layout, which a plain product redoes in each call."""

    def __init__(self, projection: Projection, like: Tensor, scale: float = 1.0) -> None:
        weight, bias = projection
        self._weight = (weight.float() * scale).to(like)
        self._bias = None if bias is None else (bias.float() * scale).to(like)
        self._packed = _can_pack(self._weight)
        if self._packed:
            self._weight = torch.ops.mkldnn._reorder_linear_weight(self._weight, None)

    def __call__(self, x: Tensor) -> Tensor:
        if not self._packed:
            return functional.linear(x, self._weight, self._bias)
        product: Tensor = torch.ops.mkldnn._linear_pointwise.default(
            x, self._weight, self._bias, "none", [], ""
        )
        return product


def _can_pack(weight: Tensor) -> bool:
    if not (weight.is_cpu and weight.numel() >= _PACK_FROM and torch.backends.mkldnn.is_available()):
        return False
    if weight.dtype == torch.bfloat16:
        return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())
    return weight.dtype == torch.float32


def fuse(*parts: Projection) -> Projection:
    """One projection whose output is that of the parts, side by side."""
    biases = [part.bias for part in parts if part.bias is not None]
    return Projection(torch.cat([part.weight for part in parts]), torch.cat(biases) if biases else None)


class FeedForward:
    def __init__(self, weights: FeedForwardWeights, like: Tensor, scale: float) -> None:
        self._gate_up = Linear(fuse(weights.gate, weights.up), like)
        self._down = Linear(weights.down, like, scale)

    def __call__(self, x: Tensor) -> Tensor:
        gate, up = self._gate_up(x).chunk(2, dim=-1)
        return self._down(functional.silu(gate).mul_(up))


class Mixture:
    """Sorts a step's tokens by expert, so that each expert runs once."""

    def __init__(self, router: Tensor, experts: list[FeedForward], routing: Routing, like: Tensor) -> None:
        self._router = router.to(like.device, torch.float32)  # rounding here would change the choice
        self._experts = experts
        self._routing = routing

    def __call__(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The output, and each token's experts, best first."""
        top_k = self._routing.top_k
        shares, chosen = functional.linear(x.float(), self._router).softmax(-1).topk(top_k)
        if self._routing.renormalize:
            shares /= shares.sum(-1, keepdim=True)
        order = chosen.flatten().argsort()
        counts = chosen.flatten().bincount(minlength=len(self._experts)).tolist()
        inputs = x[order // top_k].split(counts)
        outputs = torch.cat(
            [expert(rows) for expert, rows in zip(self._experts, inputs, strict=True) if len(rows)]
        )
        places = order.argsort().view(-1, top_k)
        return functional.embedding_bag(places, outputs, mode="sum", per_sample_weights=shares.to(x)), chosen
