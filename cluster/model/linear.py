"""Matrix products with packed weights."""

import torch
from torch import Tensor
from torch.nn import functional

from cluster.model.weights import Projection

_PACK_FROM = 1 << 16  # weights; below this, calling oneDNN costs more than the product


class Linear:
    """`scale * projection(gain * x)`, in the type and on the device of `like`.

    On a CPU the weight is packed once into oneDNN's layout, which a plain product does again in each call.
    """

    def __init__(
        self, projection: Projection, like: Tensor, gain: Tensor | None = None, scale: float = 1
    ) -> None:
        weight, bias = projection
        factor = scale if gain is None else gain.to(like.device) * scale
        self._weight = weight.to(like.device, torch.float32, copy=True).mul_(factor).to(like)
        self._bias = None if bias is None else (bias.float() * scale).to(like)
        self._packed = _can_pack(self._weight)
        if self._packed:
            self._weight = torch.ops.mkldnn._reorder_linear_weight(self._weight, None)

    def __call__(self, x: Tensor, silu: bool = False) -> Tensor:
        if self._packed:
            fused = "swish" if silu else "none"
            product: Tensor = torch.ops.mkldnn._linear_pointwise.default(
                x, self._weight, self._bias, fused, [], ""
            )
            return product
        product = functional.linear(x, self._weight, self._bias)
        return functional.silu(product, inplace=True) if silu else product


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
