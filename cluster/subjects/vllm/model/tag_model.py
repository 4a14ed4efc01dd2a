"""A model with no weights. Its layers are vLLM's own `Attention`, so a connector's hooks run around each."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest
from types import SimpleNamespace
from typing import Any, NamedTuple, Protocol

import torch
from vllm.config import get_current_vllm_config_or_none
from vllm.distributed import get_pp_group
from vllm.distributed.utils import get_pp_indices
from vllm.model_executor.layers.attention import Attention
from vllm.sequence import IntermediateTensors
from vllm.v1.attention.backend import AttentionBackend, AttentionImpl, AttentionMetadataBuilder, MultipleOf

from cluster.protocol.tokens import ALPHABET, next_token
from cluster.standins.errors import SimulatorError
from cluster.subjects.vllm.model.experts import ROUTERS, TagRouter
from cluster.subjects.vllm.model.releases import layer_spec
from cluster.subjects.vllm.model.shape import HEAD_SIZE, KV_HEADS, heads_held

_SURE = 1000.0  # a logit that the sampler's noise cannot outweigh, so that the checks know each token


@dataclass
class TagMetadata:
    """Connectors read these of FlashAttention's metadata. The table names kernel blocks."""

    num_actual_tokens: int
    query_start_loc: torch.Tensor
    seq_lens: torch.Tensor
    block_table: torch.Tensor
    slot_mapping: torch.Tensor
    kernel_blocks: int  # in a page

    @property
    def page_table(self) -> Any:
        return self.block_table.numpy()[:, :: self.kernel_blocks] // self.kernel_blocks


class StepStates(NamedTuple):
    """What a Mamba layer's kernel is given, for each request of the batch."""

    blocks: list[int]
    reads: list[bool]  # otherwise it starts from zero, whatever the block holds
    checkpoints: dict[
        int, tuple[int, int]
    ]  # by request: after so many tokens, it saves a state in that block


class PassListener(Protocol):
    """Does what attention would do to the KV cache."""

    def begin(self, token_ids: list[int], positions: list[int]) -> None: ...

    def attend(self, group: int, layer: int, metadata: TagMetadata) -> None: ...

    def experts(self) -> torch.Tensor: ...

    def recur(self, group: int, layer: int, states: StepStates) -> None: ...

    def end(self) -> None: ...


class TagMetadataBuilder(AttentionMetadataBuilder):  # type: ignore[misc]
    metadata_class = TagMetadata

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)

    def build(
        self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False
    ) -> TagMetadata:
        step = common_attn_metadata
        return self.metadata_class(
            step.num_actual_tokens,
            step.query_start_loc,
            step.seq_lens,
            step.block_table_tensor,
            step.slot_mapping,
            self.vllm_config.cache_config.block_size // self.kv_cache_spec.block_size,
        )


class TagAttentionImpl(AttentionImpl):  # type: ignore[misc]
    supports_dcp = can_return_lse_for_decode = supports_mtp_with_cp_non_trivial_interleave_size = True

    def __init__(
        self, num_heads: int, head_size: int, scale: float, num_kv_heads: int, *_: Any, **__: Any
    ) -> None:
        self.num_heads, self.head_size, self.scale, self.num_kv_heads = (
            num_heads,
            head_size,
            scale,
            num_kv_heads,
        )

    def forward(
        self, layer: Any, query: Any, key: Any, value: Any, kv_cache: Any, attn_metadata: Any, **_: Any
    ) -> None:
        layer.listener.attend(layer.group, layer.number, attn_metadata)


class TagBackend(AttentionBackend):  # type: ignore[misc]
    forward_includes_kv_cache_update = True

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_impl_cls() -> type:
        return TagAttentionImpl

    @staticmethod
    def get_builder_cls() -> type:
        return TagMetadataBuilder

    @staticmethod
    def get_supported_kernel_block_sizes(*_: Any, **__: Any) -> list[Any]:
        current = get_current_vllm_config_or_none()
        size = current and getattr(current.model_config.hf_config, "kernel_block_size", None)
        return [size or MultipleOf(1)]

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True


class TagModel(torch.nn.Module):
    """Each token follows from the one before and its position, so the host never has to wait for the KV."""

    supports_pp = True
    listener: PassListener
    seeds: Sequence[int | None] = ()  # that vLLM's sampler holds for each token of the step; None if greedy

    def __init__(self, vllm_config: Any, prefix: str = "") -> None:
        super().__init__()
        settings = vllm_config.model_config.hf_config
        self._logits = _SURE * torch.eye(ALPHABET, settings.vocab_size, dtype=torch.float32)
        self.routers = torch.nn.ModuleList(map(TagRouter, range(ROUTERS)))
        self._width = HEAD_SIZE * len(heads_held(0, vllm_config.parallel_config.tensor_parallel_size))
        self.layers = torch.nn.ModuleList()
        self.draft_layers: list[Any] = []  # a drafter puts its own here
        self.model = SimpleNamespace()  # in which a drafter looks for weights to share
        self._stage, self._depth = get_pp_group(), settings.num_hidden_layers
        self.groups: list[dict[str, Any]] = []  # each one's `kind` and `window`
        self._add_layers(vllm_config)

    def _add_layers(self, vllm_config: Any) -> None:
        self.groups = vllm_config.model_config.hf_config.tag_groups
        stage = self._stage.rank_in_group, self._stage.world_size
        for index in range(*get_pp_indices(self._depth, *stage)):
            group = index % len(self.groups)
            self.layers.append(self._layer(vllm_config, group, index, **self.groups[group]))

    def add_draft_layers(self, vllm_config: Any) -> None:
        self.draft_layers.append(self._layer(vllm_config, 0, self._depth, **self.groups[0]))

    def take_groups(self, made: Sequence[Any]) -> None:
        """Once vLLM has made its groups and allocated them. It tells each attention layer its `pages`, the
        `page_bytes` with any padding, and the `total_heads` that the ranks share out."""
        for layer in (*self.layers, *self.draft_layers):
            if layer.group >= len(made) or layer.layer_name not in made[layer.group].layer_names:
                theirs = [sorted(group.layer_names) for group in made]
                raise SimulatorError(
                    f"vLLM put the tag model's layers into other KV cache groups than kvrig's: {theirs}"
                )
            layer.pages, layer.page_bytes, layer.total_heads = layer.kv_cache, 0, KV_HEADS

    def _layer(self, vllm_config: Any, group: int, index: int, kind: str, window: int, dtype: str) -> Any:
        heads = self._width // HEAD_SIZE
        layer = Attention(
            heads,
            HEAD_SIZE,
            scale=1.0,
            cache_config=vllm_config.cache_config,
            per_layer_sliding_window=window or None,
            prefix=f"model.layers.{index}.attn",
            attn_backend=TagBackend,
        )
        layer.group = group
        if dtype:
            layer.kv_cache_torch_dtype = getattr(torch, dtype)
        if kind in ("private_window", "ring"):  # only particular models' own layers ask for these
            shape = {"num_kv_heads": heads, "head_size": HEAD_SIZE, "dtype": layer.kv_cache_torch_dtype}
            spec = layer_spec(kind, window, block_size=vllm_config.cache_config.block_size, **shape)
            layer.get_kv_cache_spec = layer.get_kv_cache_config = lambda _: spec
        layer.use_direct_call = True  # a hook may block, which it could not do under torch's dispatcher
        return layer

    def listen(self, listener: PassListener) -> None:
        for part in (self, *self.layers):
            part.listener = listener

    def embed_input_ids(self, input_ids: torch.Tensor) -> torch.Tensor:
        return torch.zeros(len(input_ids), KV_HEADS * HEAD_SIZE, dtype=torch.bfloat16)

    def run_layers(self, layers: Any, input_ids: torch.Tensor) -> None:
        blank = self.embed_input_ids(input_ids)[:, : self._width]
        for layer in layers:
            layer(blank, blank, blank)

    def make_empty_intermediate_tensors(self, batch_size: int, dtype: Any, device: Any) -> Any:
        return IntermediateTensors({"tokens": torch.zeros(batch_size, 1, dtype=torch.int64)})

    def forward(
        self, input_ids: torch.Tensor, positions: torch.Tensor, intermediate_tensors: Any = None, **_: Any
    ) -> Any:
        """A pipeline stage passes its tokens on to the next."""
        if intermediate_tensors is not None:
            input_ids = intermediate_tensors["tokens"][:, 0]
        tokens, places = input_ids.tolist(), positions.tolist()
        self.listener.begin(tokens, places)
        self.run_layers(self.layers, input_ids)
        for number, router in enumerate(self.routers):
            capture: Any = router.capture_fn
            if capture:
                capture(self.listener.experts()[number])
        self.listener.end()
        if not self._stage.is_last_rank:
            return IntermediateTensors({"tokens": input_ids[:, None].long()})
        steps = zip_longest(tokens, places, self.seeds)
        return torch.tensor([[next_token(token, at + 1, seed)] for token, at, seed in steps])

    def compute_logits(self, hidden_states: torch.Tensor) -> torch.Tensor:
        return self._logits[hidden_states[:, 0]]

    def load_weights(self, weights: Any) -> set[str]:
        return set()
