"""The weights of a layer's MLP, or of its experts."""

from cluster.model.shape.keys import Keys
from cluster.model.shape.modules import Module, block


def feed_forward(keys: Keys, layer: int, parts: frozenset[str]) -> list[Module]:
    if keys.get("mixer_only") and not parts & {"mlp", "moe"}:
        return []
    hidden, experts = keys.number("hidden_size"), keys.number("num_experts", 0)
    width = keys.number("intermediate_size", 4 * hidden, layer)
    dense = _mlp(keys, hidden * keys.number("intermediate_size_mlp", width), "mlp")
    if experts < 2 or "mlp" in parts or not _is_routed(keys, layer):
        return dense
    width = keys.number("moe_intermediate_size", width, layer)
    latent = keys.number("moe_latent_size", 0)  # tokens are projected down to this width for the experts
    routed = experts * (latent or hidden) * width
    if keys.get("enable_moe_block"):  # Gemma 4 runs its experts beside the MLP
        return [*dense, *block("router", proj=hidden * experts), *_mlp(keys, routed, "experts.0")]
    shared = keys.number("shared_expert_intermediate_size", 0) or keys.number("n_shared_experts", 0) * width
    return [
        *block(
            "mlp", gate=hidden * experts, fc1_latent_proj=hidden * latent, fc2_latent_proj=hidden * latent
        ),
        *_mlp(keys, hidden * shared, "mlp", "shared_experts"),
        *_mlp(keys, routed, "mlp", "experts.0"),
    ]


def _mlp(keys: Keys, matrix: int, *path: str) -> list[Module]:
    gate = 0 if keys.get("gated_mlp") is False else matrix
    return block(*path, gate_proj=gate, up_proj=matrix, down_proj=matrix)


def _is_routed(keys: Keys, layer: int) -> bool:
    if kinds := keys.get("mlp_layer_types"):
        return bool(kinds[layer] == "sparse")
    if (indices := keys.get("moe_layers")) is not None:
        return layer in indices
    period = keys.number("moe_layer_freq", 1, layer)  # or a list, with 0 for each dense layer
    return (
        period > 0
        and layer % period == 0
        and layer >= keys.number("first_k_dense_replace", 0)
        and (keys.get("moe_layer_end_index") == -1 or layer <= keys.number("moe_layer_end_index", layer))
        and layer not in (keys.get("mlp_only_layers") or ())
        and (layer + 1) % (keys.number("decoder_sparse_step", 1) or 1) == 0
    )
