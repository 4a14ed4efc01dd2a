"""A layer's weight matrices, under the names that checkpoints give them."""

from typing import NamedTuple

# kvrig's name for a part of a module's path, and what other families call it.
_ALSO_CALLED = {
    "self_attn": ("attn", "attention", "self_attention", "mixer"),
    "mamba": ("mixer",),
    "mlp": ("block_sparse_moe", "feed_forward", "ffn", "moe", "mixer"),
    "shared_experts": ("shared_expert",),
    "experts.0": ("experts",),
    "gate": ("router",),
    "q_proj": ("qkv_proj",), "k_proj": ("qkv_proj",), "v_proj": ("qkv_proj",),
    "gate_proj": ("gate_up_proj", "w1"), "up_proj": ("gate_up_proj", "w3"), "down_proj": ("w2",),
    "in_proj_qkv": ("in_proj_qkvz",), "in_proj_z": ("in_proj_qkvz",),
}  # fmt: skip


class Module(NamedTuple):
    path: tuple[str, ...]  # within its layer; expert 0 stands for all the routed experts
    parameters: int

    @property
    def routed(self) -> bool:
        return "experts.0" in self.path

    def names(self, layer: int) -> list[str]:
        names = [f"model.layers.{layer}"]
        for part in self.path:
            names = [f"{name}.{each}" for name in names for each in (part, *_ALSO_CALLED.get(part, ()))]
        return names


def block(*path: str, **parameters: int) -> list[Module]:
    return [Module((*path, name), count) for name, count in parameters.items() if count]
