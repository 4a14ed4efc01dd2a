"""A tag model whose layers are those that vLLM's own class for a real model builds, without weights.

So the KV cache specs, the layers' names and the Mamba metadata are the real model's.
"""

import copy
from collections.abc import Sequence
from functools import cache, partial
from math import gcd
from typing import Any
from unittest import mock

import torch
from vllm import ModelRegistry
from vllm.config import set_current_vllm_config
from vllm.distributed import parallel_state
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.attention.kv_transfer_utils import maybe_transfer_kv_layer
from vllm.model_executor.layers.attention.mla_attention import MLAAttention, MLACommonMetadata
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.layers.mamba.abstract import MambaBase
from vllm.platforms import current_platform
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention.backend import MLAAttentionImpl
from vllm.v1.core.kv_cache_planning import get_kv_cache_groups
from vllm.v1.worker.gpu.attn_utils import get_kv_cache_layer_configs

from cluster.standins.patching import after, assign, nothing, wrap
from cluster.subjects.vllm.model.mamba import install_mamba, states_in_step
from cluster.subjects.vllm.model.tag_model import TagBackend, TagMetadata, TagMetadataBuilder, TagModel
from cluster.subjects.vllm.model.worker import join_groups

_LAYERS = "vllm.model_executor.layers"
_KINDS = {"FullAttentionManager": "full", "SlidingWindowManager": "window", "MambaManager": "recurrent"}
_ABOUT_KV = ("is_hybrid", "has_inner_state", "get_mamba_", "get_packed_", "get_kv_cache_", "supports_mamba_")
"""What the engine asks of a model's class as it plans the KV cache."""


class UncheckedKv(ValueError):
    """The model keeps KV in a way that kvrig's checks do not follow."""


class TagMlaMetadata(TagMetadata, MLACommonMetadata):  # type: ignore[misc]
    """Connectors tell MLA by this class."""


class TagMlaMetadataBuilder(TagMetadataBuilder):
    metadata_class = TagMlaMetadata


class TagMlaImpl(MLAAttentionImpl):  # type: ignore[misc]
    supports_dense_mha_prefill = False
    supports_dcp = can_return_lse_for_decode = supports_mtp_with_cp_non_trivial_interleave_size = True
    forward_mha = forward_mqa = nothing

    def __init__(self, **settings: Any) -> None:
        self.is_sparse = "topk_indices_buffer" in settings


class TagMlaBackend(TagBackend):
    @staticmethod
    def get_impl_cls() -> type:
        return TagMlaImpl

    @staticmethod
    def get_builder_cls() -> type:
        return TagMlaMetadataBuilder

    @classmethod
    def is_mla(cls) -> bool:
        return True


class RealLayer(torch.nn.Module):
    """Stands where the model would call one of its layers that keep KV."""

    listener: Any
    group: int
    number: int
    ranks: int
    spec: Any
    pages: torch.Tensor

    def __init__(self, name: str, real: Any, block_size: int) -> None:
        super().__init__()
        self.layer_name, self._is_state = name, isinstance(real, MambaBase)
        self._has_hooks = isinstance(real, Attention | MLAAttention)  # an indexer's cache has none
        if not (self._is_state or isinstance(real, Attention)):
            real.get_attn_backend = lambda: TagMlaBackend
        if self._is_state and (every := real.get_cache_checkpoint_alignment()):
            # Its kernel saves a state only every so many tokens, and vLLM would raise the block size to that.
            real.get_cache_checkpoint_alignment = partial(gcd, every, block_size)
        after(real, "bind_kv_cache", lambda _, pages: vars(self).update(pages=pages))

    def sections(self) -> list[tuple[torch.Tensor, int]]:
        ranks, found = self.ranks, []
        parts = self.spec.split(self.pages.as_subclass(torch.Tensor))
        for part, spec in zip(parts.values(), self.spec.components.values(), strict=True):
            for section in spec.slice_for_tp_transfer(part).values():
                shards = 1 if self.spec.tp_replicated else getattr(spec, "max_tp_shards", None) or ranks
                found.append((section, section.shape[1] * min(ranks, shards)))
        return found

    def forward(self, *_: torch.Tensor) -> None:
        if self._is_state:
            self.listener.recur(self.group, self.number, states_in_step(self.layer_name))
        else:
            (_attend_between_hooks if self._has_hooks else _attend)(self, self.layer_name)


def _attend(layer: RealLayer, layer_name: str) -> None:
    layer.listener.attend(layer.group, layer.number, get_forward_context().attn_metadata[layer_name])


_attend_between_hooks = maybe_transfer_kv_layer(_attend)


class RealTagModel(TagModel):
    real_class: Any

    def _add_layers(self, vllm_config: Any) -> None:
        self._settings, context = vllm_config, vllm_config.compilation_config.static_forward_context
        # The process makes its groups once, and only for a model with experts does it make theirs.
        experts = parallel_state._EP or parallel_state._TP
        with torch.device("meta"), mock.patch.object(parallel_state, "_EP", experts):
            self.real_class(vllm_config=vllm_config, prefix="")
        vllm_config.compilation_config.static_all_moe_layers.clear()
        for name, layer in list(context.items()):
            if not isinstance(layer, AttentionLayerBase):
                del context[name]
            elif not layer.kv_sharing_target_layer_name:
                self.layers.append(RealLayer(name, layer, vllm_config.cache_config.block_size))

    def add_draft_layers(self, vllm_config: Any) -> None:
        """They are copies of those that keep the KV of the model's last layer, as with MTP."""
        context, depth = vllm_config.compilation_config.static_forward_context, self._depth
        last: Any
        for last in self.layers:
            name = last.layer_name.replace(f"layers.{depth - 1}.", f"layers.{depth}.")
            if name != last.layer_name:
                real = context[name] = copy.copy(context[last.layer_name])
                del real.bind_kv_cache  # the original's listener
                real.layer_name = real.prefix = name
                self.draft_layers.append(RealLayer(name, real, vllm_config.cache_config.block_size))

    def take_groups(self, made: Sequence[Any]) -> None:
        size = self._settings.cache_config.block_size
        self.groups = [_kind_of(group, size) if group.layer_names else {} for group in made]
        heads = self._settings.model_config.get_total_num_kv_heads()
        for index, group in enumerate(made):
            mine = [
                each for each in (*self.layers, *self.draft_layers) if each.layer_name in group.kv_cache_specs
            ]
            for layer in mine:
                spec = layer.spec = group.kv_cache_specs[layer.layer_name]
                layer.group, layer.page_bytes = index, spec.page_size_bytes
                layer.total_heads = getattr(spec, "max_tp_shards", None) or heads
                layer.ranks = self._settings.parallel_config.tensor_parallel_size


def _kind_of(group: Any, block_size: int) -> dict[str, Any]:
    manager, name = group.manager_cls.__name__, group.layer_names[0]
    kind = _KINDS.get(manager)
    if not kind or (kind != "recurrent" and not group.prefix_cacheable):
        raise UncheckedKv(f"vLLM keeps the KV of {name} with a {manager}")
    if kind != "recurrent" and any(spec.num_states != block_size for spec in group.kv_cache_specs.values()):
        raise UncheckedKv(f"a block of {name} does not hold {block_size} tokens, as the others do")
    return {"kind": kind, "window": group.manager_config.params.sliding_window if kind == "window" else 0}


@cache
def install_real_layers(architecture: str) -> None:
    """From now on that name gives the tag model, in this process."""
    real = ModelRegistry.models[architecture].load_model_cls()
    kept = {name: getattr(real, name) for name in dir(real) if name.startswith(_ABOUT_KV)}
    ModelRegistry.register_model(
        architecture, type(architecture, (RealTagModel,), kept | {"real_class": real})
    )
    assign(
        {
            f"{_LAYERS}.attention.mla_attention:get_attn_backend": lambda *_, **__: TagMlaBackend,
            f"{_LAYERS}.attention.mla_attention:get_mla_prefill_backend": lambda _: nothing,
            f"{_LAYERS}.fused_moe.unquantized_fused_moe_method:select_unquantized_moe_backend": _no_kernel,
        }
    )
    if kept.get("is_hybrid") or kept.get("has_inner_state"):
        _install_states()


@cache
def _install_states() -> None:
    install_mamba()
    wrap({"vllm.v1.worker.utils:AttentionGroup.build_metadata": _with_checkpoints})


def _with_checkpoints(build: Any, group: Any, common: Any, *arguments: Any, **keywords: Any) -> Any:
    """Each family of kernels gets them in a form of its own."""
    built = build(group, common, *arguments, **keywords)
    if common.mamba_prefill_checkpoints:
        built.tag_checkpoints = common.mamba_prefill_checkpoints
    return built


def _no_kernel(*_: Any, **__: Any) -> tuple[None, None]:
    return None, None


def planned_groups(vllm_config: Any) -> tuple[list[dict[str, Any]], int]:
    """Those that an engine would make, and their block size, which vLLM raises until a state fits a page."""
    model = ModelRegistry.models[vllm_config.model_config.architecture].load_model_cls()
    with set_current_vllm_config(vllm_config), set_default_torch_dtype(vllm_config.model_config.dtype):
        join_groups(vllm_config)
        model(vllm_config)
        current_platform.update_block_size_for_backend(vllm_config)
        vllm_config.cache_config.kv_cache_layout = "LBHNC"
        made = get_kv_cache_groups(vllm_config, get_kv_cache_layer_configs(vllm_config))
    size = vllm_config.cache_config.block_size
    return [_kind_of(group, size) for group in made], size
