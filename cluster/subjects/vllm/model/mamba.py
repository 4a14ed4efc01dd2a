"""The tag model with Mamba-2 layers. vLLM sizes, indexes, migrates and transfers their states itself."""

from functools import cache
from typing import Any

import torch
from vllm import ModelRegistry
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.mamba.abstract import MambaBase
from vllm.model_executor.layers.mamba.mamba_utils import (
    MambaStateCopyFuncCalculator,
    MambaStateShapeCalculator,
)
from vllm.v1.attention.backends.registry import MambaAttentionBackendEnum

from cluster.standins.device.streams import current_stream
from cluster.standins.patching import assign, wrap
from cluster.subjects.vllm.model.images import register_with_images
from cluster.subjects.vllm.model.releases import sharded_state_spec
from cluster.subjects.vllm.model.shape import STATE_HEADS, STATE_SIZE
from cluster.subjects.vllm.model.tag_model import StepStates, TagModel

# With these, one channel's past inputs make a 64-bit word, and so does one head's state.
_DTYPES = (torch.bfloat16, torch.float32)
_CONV_WIDTH = 5


def _state_shapes(vllm_config: Any) -> Any:
    return MambaStateShapeCalculator.mamba2_state_shape(
        tp_world_size=vllm_config.parallel_config.tensor_parallel_size,
        intermediate_size=STATE_HEADS,
        n_groups=STATE_HEADS,
        num_heads=STATE_HEADS,
        head_dim=1,
        state_size=STATE_SIZE,
        conv_kernel=_CONV_WIDTH,
    )


class TagMamba(torch.nn.Module, MambaBase):  # type: ignore[misc]
    listener: Any

    def __init__(self, vllm_config: Any, name: str, group: int) -> None:
        super().__init__()
        self.layer_name = self.prefix = name
        self.group = group
        self._shapes = _state_shapes(vllm_config)
        self.kv_cache = (torch.tensor([]), torch.tensor([]))
        vllm_config.compilation_config.static_forward_context[name] = self

    @property
    def mamba_type(self) -> Any:
        return MambaAttentionBackendEnum.MAMBA2

    def get_state_shape(self) -> Any:
        return self._shapes

    def get_state_dtype(self) -> tuple[torch.dtype, ...]:
        return _DTYPES

    def get_kv_cache_spec(self, vllm_config: Any) -> Any:
        return sharded_state_spec(super().get_kv_cache_spec(vllm_config), self._channels(self._shapes[1][0]))

    def sections(self) -> list[tuple[torch.Tensor, int]]:
        conv, heads = (each.as_subclass(torch.Tensor) for each in self.kv_cache)
        parts = *conv.split(list(self._channels(heads.shape[1]).values()), dim=1), heads
        return list(zip(parts, [*self._channels(STATE_HEADS).values(), STATE_HEADS], strict=True))

    @staticmethod
    def _channels(heads: int) -> dict[str, int]:
        return {"x": heads, "B": heads * STATE_SIZE, "C": heads * STATE_SIZE}

    def forward(self, *_: torch.Tensor) -> None:
        self.listener.recur(self.group, self.number, states_in_step(self.layer_name))


def states_in_step(layer: str) -> StepStates:
    """Decoding requests come first in the batch, and their kernel always reads the state."""
    step = get_forward_context().attn_metadata[layer]
    checkpoints = getattr(step, "tag_checkpoints", {})
    if hasattr(step, "non_spec_state_indices_tensor"):  # a gated delta net's, or KDA's
        blocks = step.non_spec_state_indices_tensor[: step.num_decodes + step.num_prefills].tolist()
        reads = step.has_initial_state.tolist() if step.num_prefills else [True] * len(blocks)
        return StepStates(blocks, reads, checkpoints)
    blocks = step.state_indices_tensor_d[: step.num_decodes, 0].tolist() if step.num_decodes else []
    reads = [True] * len(blocks)
    if step.num_prefills:
        blocks += step.state_indices_tensor_p.tolist()
        reads += step.has_initial_states_p.tolist()
    return StepStates(blocks, reads, checkpoints)


class TagHybridModel(TagModel):
    is_hybrid = has_inner_state = True

    @classmethod
    def get_mamba_state_shape_from_config(cls, vllm_config: Any) -> Any:
        return _state_shapes(vllm_config)

    @classmethod
    def get_mamba_state_dtype_from_config(cls, vllm_config: Any) -> tuple[torch.dtype, ...]:
        return _DTYPES

    @classmethod
    def get_mamba_state_copy_func(cls) -> Any:
        return MambaStateCopyFuncCalculator.mamba2_state_copy_func()

    @classmethod
    def get_mamba_state_copy_funcs(cls, mamba_types: set[Any]) -> dict[Any, Any]:
        return dict.fromkeys(mamba_types, cls.get_mamba_state_copy_func())

    def _layer(self, vllm_config: Any, group: int, index: int, kind: str, window: int, dtype: str) -> Any:
        if kind != "recurrent":
            return super()._layer(vllm_config, group, index, kind, window, dtype)
        return TagMamba(vllm_config, f"model.layers.{index}.mixer", group)


def _move_states_in_order(
    precopy: Any, context: Any, count: int, columns: Any, sources: Any, biases: Any, rows: Any
) -> None:
    """The kernel runs at once, so it waits for the steps before it. It does so only if a state changes its
    block, or no step of a hybrid model would ever be planned ahead."""
    old, new = sources[rows[:count]], columns[rows[:count]]
    if ((old >= 0) & (old != new)).any():
        current_stream().synchronize()
        precopy(context, count, columns, sources, biases, rows)


@cache
def install_mamba() -> None:
    ModelRegistry.register_model("TagHybridModel", TagHybridModel)
    register_with_images(TagHybridModel)
    wrap({"vllm.v1.worker.mamba_utils:MambaSpecDecodeGPUContext.run_fused_precopy": _move_states_in_order})
    assign({"vllm.v1.worker.mamba_utils:_TEMPORAL_TILES": 1})  # so small a state lies in the first
