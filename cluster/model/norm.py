"""RMS norm, less its weights: the product that follows takes those in."""

from ctypes import CDLL

import torch
from torch import Tensor


def gain_of(weight: Tensor) -> Tensor:
    """What is left to multiply by after a `Norm`."""
    gain: Tensor = weight.float() * len(weight) ** 0.5
    return gain


class Norm:
    def __init__(self, width: int, eps: float, like: Tensor, kernels: CDLL | None) -> None:
        self._kernels = kernels
        self._least_squares = eps * width
        self._least_length = like.new_tensor([self._least_squares**0.5], dtype=torch.float32)

    def __call__(self, hidden: Tensor) -> Tensor:
        length: Tensor = torch.linalg.vector_norm(hidden, dim=-1, keepdim=True, dtype=torch.float32)
        return (hidden / length.hypot_(self._least_length)).to(hidden.dtype)

    def after_adding(self, hidden: Tensor, added: Tensor) -> Tensor:
        """It adds in place. Both are [token, width] and contiguous."""
        if not self._kernels:
            return self(hidden.add_(added))
        normed = torch.empty_like(hidden)
        pointers = hidden.data_ptr(), added.data_ptr(), normed.data_ptr()
        self._kernels.add_and_norm(*pointers, *hidden.shape, self._least_squares, torch.get_num_threads())
        return normed
