"""The dense and the routed feed-forward layer. Each takes its input from a `Norm`, whose gain it applies."""

import torch
from torch import Tensor
from torch.nn import functional

from cluster.model.architecture import Routing
from cluster.model.linear import Linear
from cluster.model.weights import FeedForwardWeights


class FeedForward:
    def __init__(self, weights: FeedForwardWeights, like: Tensor, gain: Tensor, scale: float) -> None:
        # Fusing the gate with its SiLU saves more than fusing it with `up` would.
        self._gate = Linear(weights.gate, like, gain)
        self._up = Linear(weights.up, like, gain)
        self._down = Linear(weights.down, like, scale=scale)

    def __call__(self, x: Tensor) -> Tensor:
        return self._down(self._gate(x, silu=True).mul_(self._up(x)))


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
