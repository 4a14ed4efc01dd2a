"""Makes the tag model multimodal. Its encoder gives each placeholder an embedding that spells a token, and
vLLM's own scheduler, encoder cache and runner decide which embedding reaches which position."""

from collections.abc import Sequence
from functools import cache
from types import SimpleNamespace
from typing import Any

import torch
from vllm import ModelRegistry
from vllm.multimodal import MULTIMODAL_REGISTRY
from vllm.multimodal.inputs import (
    MultiModalBatchedField,
    MultiModalFeatureSpec,
    MultiModalFieldElem,
    MultiModalKwargsItem,
    PlaceholderRange,
)

from cluster.protocol.tags import Images, image_digest, image_tokens
from cluster.standins.patching import nothing
from cluster.subjects.vllm.model.tag_model import TagModel

_SHIFTS = torch.arange(0, 32, 8)  # bfloat16 holds a byte exactly


def features_of(images: Images) -> list[Any]:
    """As vLLM's front end hands them to the engine."""
    features = []
    for name, offset, length in images:
        pixels = MultiModalFieldElem(torch.tensor(image_tokens(name, length)), MultiModalBatchedField())
        digest, item = image_digest(name, length), MultiModalKwargsItem({"pixels": pixels})
        place = PlaceholderRange(offset, length)
        features.append(MultiModalFeatureSpec(item, "image", digest, place, mm_hash=digest))
    return features


class _Limits:
    """All that the engine asks of a model's processor. vLLM works out the encoder's budget from it."""

    supported_mm_limits = allowed_mm_limits = {"image": 64}  # noqa: RUF012
    data_parser = SimpleNamespace(placeholder_metadata_fields=lambda _: frozenset())

    def __init__(self, ctx: Any) -> None:
        self.ctx = ctx

    def get_mm_max_tokens_per_item(self, **_: Any) -> dict[str, int]:
        return {"image": self.ctx.model_config.hf_config.longest_image}


class SeesImages(TagModel):
    supports_multimodal = requires_raw_input_tokens = True

    def embed_multimodal(self, pixels: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        return [(tokens[:, None] >> _SHIFTS & 0xFF).to(torch.bfloat16) for tokens in pixels]

    def embed_input_ids(
        self, input_ids: torch.Tensor, multimodal_embeddings: Any = (), is_multimodal: Any = None
    ) -> torch.Tensor:
        embeddings = super().embed_input_ids(input_ids)
        if multimodal_embeddings:
            embeddings[is_multimodal, : len(_SHIFTS)] = torch.cat(multimodal_embeddings)
        return embeddings

    def forward(
        self,
        input_ids: torch.Tensor,
        positions: torch.Tensor,
        intermediate_tensors: Any = None,
        **inputs: Any,
    ) -> Any:
        if intermediate_tensors is not None:
            return super().forward(input_ids, positions, intermediate_tensors)
        spelled = (inputs["inputs_embeds"][: len(input_ids), : len(_SHIFTS)].long() << _SHIFTS).sum(1)
        return super().forward(torch.where(spelled > 0, spelled, input_ids), positions)


def register_with_images(model: type[TagModel]) -> None:
    name = f"{model.__name__}WithImages"
    register = MULTIMODAL_REGISTRY.register_processor(
        lambda info, *_, **__: SimpleNamespace(info=info), info=_Limits, dummy_inputs=nothing
    )
    ModelRegistry.register_model(name, register(type(name, (SeesImages, model), {})))


@cache
def install_images() -> None:
    register_with_images(TagModel)
