"""A drafter with its own KV, for vLLM's own EAGLE and MTP speculators to run."""

from functools import cache, partial
from types import SimpleNamespace
from typing import Any

import torch
from vllm import ModelRegistry
from vllm.config import set_current_vllm_config
from vllm.utils.torch_utils import set_default_torch_dtype

from cluster.protocol.tokens import ALPHABET
from cluster.standins.patching import assign, wrap
from cluster.subjects.vllm.model.drafter import guess
from cluster.subjects.vllm.model.tag_model import PassListener

_AS_THE_MODEL = ("vocab_size", "num_attention_heads", "max_position_embeddings")
_SPEC_DECODE = "vllm.v1.worker.gpu.spec_decode"


class TagDrafter(torch.nn.Module):
    """At each position it is given the next token, and guesses the one after that."""

    listener: PassListener
    target: Any

    def __init__(self, vllm_config: Any, prefix: str = "") -> None:
        super().__init__()
        self.model = SimpleNamespace()

    def listen(self, listener: PassListener) -> None:
        for part in (self, *self.target().draft_layers):
            part.listener = listener

    def embed_input_ids(self, input_ids: torch.Tensor) -> torch.Tensor:
        blank: torch.Tensor = self.target().embed_input_ids(input_ids)
        return blank

    def forward(
        self, input_ids: torch.Tensor, positions: torch.Tensor, hidden_states: torch.Tensor, **_: Any
    ) -> torch.Tensor:
        tokens, places = input_ids.tolist(), positions.tolist()
        self.listener.begin(tokens, places)
        self.target().run_layers(self.target().draft_layers, input_ids)
        self.listener.end()
        guesses = [[guess(token % ALPHABET, at + 2)] for token, at in zip(tokens, places, strict=True)]
        return torch.tensor(guesses).to(hidden_states.dtype).expand_as(hidden_states)

    def compute_logits(self, hidden_states: torch.Tensor) -> torch.Tensor:
        logits: torch.Tensor = self.target().compute_logits(hidden_states[:, :1].long())
        return logits

    def load_weights(self, weights: Any) -> set[str]:
        return set()


def _with_layers(load: Any, speculator: Any, target: Any, *more: Any) -> Any:
    drafter = load(speculator, target, *more)
    drafter.target = lambda: target
    with set_current_vllm_config(speculator.vllm_config), set_default_torch_dtype(speculator.dtype):
        target.add_draft_layers(speculator.vllm_config)
    return drafter


def drafter_overrides(speculative: Any) -> Any:
    """The drafter's config is the model's own file, under another name."""
    target = speculative.target_model_config.hf_text_config
    return partial(as_drafter, **{name: getattr(target, name) for name in _AS_THE_MODEL})


def as_drafter(hf_config: Any, **sizes: int) -> Any:
    hf_config.update(sizes | {"architectures": ["TagDrafter"], "num_nextn_predict_layers": 1})
    hf_config.eagle_config = {"use_aux_hidden_state": False}
    return hf_config


@cache
def install_draft_model() -> None:
    for prefix in "", "Eagle", "Eagle3":
        ModelRegistry.register_model(f"{prefix}TagDrafter", TagDrafter)
    configs = f"{_SPEC_DECODE}.speculator_config:DraftModelSpeculatorConfig"
    assign({f"{configs}.draft_hf_overrides": staticmethod(drafter_overrides)})
    speculators = "eagle.speculator:EagleSpeculator", "mtp.speculator:MTPSpeculator"
    wrap({f"{_SPEC_DECODE}.{each}.load_draft_model": _with_layers for each in speculators})
