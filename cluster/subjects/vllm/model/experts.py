"""The tag model's routers. vLLM captures what they choose, stores it by block and returns it."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from cluster.protocol.layout import Layout
from cluster.protocol.tokens import expert_rows

ROUTERS = 2  # the fewest layers that a tag model has. Each chooses half of a token's row


class TagRouter(torch.nn.Module):
    """What vLLM calls a `RoutedExpertsCaptureSource`."""

    def __init__(self, layer_id: int) -> None:
        super().__init__()
        self.layer_id = layer_id
        self.capture_fn: Callable[[torch.Tensor], None] | None = None  # vLLM sets it


def model_settings(layout: Layout) -> dict[str, int]:
    return {"num_local_experts": layout.num_experts, "num_experts_per_tok": _width(layout)}


def choices(stamps: Sequence[int], layout: Layout) -> torch.Tensor:
    """By router, token and place."""
    rows = np.frombuffer(expert_rows(stamps, layout), np.int16).reshape(len(stamps), -1)
    padded = np.zeros((len(stamps), ROUTERS * _width(layout)), np.int32)
    padded[:, : rows.shape[1]] = rows
    return torch.from_numpy(padded).view(len(stamps), ROUTERS, -1).swapaxes(0, 1)


def rows_of(routed_experts: Any, layout: Layout) -> bytes:
    """Of an `EngineCoreOutput`, as kvrig's client takes them."""
    rows = routed_experts[:, :ROUTERS].reshape(len(routed_experts), ROUTERS * _width(layout))
    return bytes(rows[:, : layout.row_bytes // 2].astype(np.int16).tobytes())


def _width(layout: Layout) -> int:
    return -(-layout.row_bytes // 2 // ROUTERS)
