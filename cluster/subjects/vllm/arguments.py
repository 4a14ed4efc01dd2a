"""Turns a config into vLLM's engine arguments."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from cluster.protocol.config import Config
from cluster.protocol.layout import Layout
from cluster.subjects.vllm.model.draft_model import install_draft_model
from cluster.subjects.vllm.model.drafter import install_drafter
from cluster.subjects.vllm.model.experts import model_settings
from cluster.subjects.vllm.model.fast_kernels import install_fast_kernels
from cluster.subjects.vllm.model.images import install_images
from cluster.subjects.vllm.model.ranks import RanksInThreads
from cluster.subjects.vllm.model.shape import HEAD_SIZE, LAYERS_PER_GROUP
from cluster.subjects.vllm.options import options_of
from cluster.subjects.vllm.parallelism import Place, Split, has_experts, most
from cluster.subjects.vllm.real_model import has_real_layers, hf_config_of, hf_overrides, keeps_fp8_kv
from cluster.subjects.vllm.speculation import has_draft_kv, speculative_config

MODEL_FOLDER = Path(__file__).with_name("model")
_HEADS = 4  # as the built-in models have, so that the same ranks divide them


def engine_arguments(config: Config, layout: Layout, given: dict[str, Any] | None = None) -> dict[str, Any]:
    """All but a worker's connectors and ranks. `given` are the user's own."""
    given = dict(given or {})
    engine, groups = config.engine, layout.groups
    given.pop("hf_overrides", None)
    if events := given.get("kv_events_config"):  # the engine makes them, but a real router must get none
        given["kv_events_config"] = {"enable_kv_cache_events": events.get("enable_kv_cache_events", False)}
        given["kv_events_config"]["publisher"] = "null"
    ahead = engine.steps_in_flight + has_draft_kv(config)
    # vLLM keeps room for drafts even past a request's last token, which kvrig's pool sizes leave out.
    draft_blocks = len(groups) * -(-engine.draft_tokens * ahead // layout.block_size)
    ranked = any(request.priority for request in config.workload.requests or ())
    image = _longest_image(config)
    drafting = speculative_config(given.pop("speculative_config", {}), engine.draft_tokens)
    return {
        "model": str(MODEL_FOLDER),
        **_model_arguments(config, layout, given.get("max_model_len", 0)),
        "block_size": engine.block_size,
        "num_gpu_blocks_override": engine.blocks + 1 + draft_blocks,  # and the null block
        "max_num_batched_tokens": engine.max_batched_tokens,
        "max_num_seqs": min(engine.max_seqs, engine.max_batched_tokens),
        "enable_prefix_caching": engine.prefix_cache,
        "async_scheduling": engine.steps_in_flight > 1,
        **({"enable_return_routed_experts": True} if config.capture_experts else {}),
        **({"scheduling_policy": "priority"} if ranked else {}),
        **({"mm_processor_cache_gb": 0} if image else {}),  # half of that cache is the API server's
        **({"speculative_config": drafting} if engine.draft_tokens else {}),
        **given,
    }


def _model_arguments(config: Config, layout: Layout, max_model_len: int) -> dict[str, Any]:
    shared: dict[str, Any] = {}
    if size := options_of(config).kernel_block_size:
        shared["kernel_block_size"] = size
    if has_real_layers(config):
        precision = {"kv_cache_dtype": "fp8"} if keeps_fp8_kv(config) else {}
        return {"hf_config": hf_config_of(config) | shared, **precision}
    mixed, image = options_of(config).mixed_precision, _longest_image(config)
    groups = [
        {"kind": group.kind, "window": group.window, "dtype": "float16" if mixed and number else None}
        for number, group in enumerate(layout.groups)
    ]
    model = ("TagHybridModel" if layout.has_state else "TagModel") + "WithImages" * bool(image)
    overrides = {
        "num_hidden_layers": max(LAYERS_PER_GROUP, most(config, "pipeline")) * len(groups),
        "vocab_size": layout.vocab_size,
        "max_position_embeddings": max(layout.max_context, max_model_len),
        "tag_groups": groups,
        "architectures": [model],
        **({"longest_image": image} if image else {}),
        **({"num_attention_heads": _HEADS, "head_dim": HEAD_SIZE} if config.has_ranks else {}),
        **({"num_local_experts": _HEADS} if has_experts(config) else {}),
        **(model_settings(layout) if config.capture_experts else {}),
    }
    return {"hf_overrides": overrides | shared | hf_overrides(config)}


def _longest_image(config: Config) -> int:
    return max((image.length for each in config.workload.requests or () for image in each.images), default=0)


def worker_arguments(transfer: dict[str, Any] | None, place: Place) -> dict[str, Any]:
    split, arguments = place.split, dict[str, Any](kv_transfer_config=transfer)
    if split.tensor > 1:
        arguments["tensor_parallel_size"] = split.tensor
    if split.data > 1:
        arguments["data_rank"] = place.data_rank
    return arguments | ({"distributed_executor_backend": RanksInThreads} if split != Split() else {})


def model_installers(config: Config, layout: Layout) -> list[Callable[[], None]]:
    """For the parts that not every release has."""
    installers: list[Callable[[], None]] = []
    if config.engine.draft_tokens:
        installers.append(install_draft_model if has_draft_kv(config) else install_drafter)
    if most(config, "decode_context") > 1:  # Triton's interpreter refuses a mask in its slot mapping
        installers.append(install_fast_kernels)
    installers += [install_images] if _longest_image(config) else []
    if has_real_layers(config):
        from cluster.subjects.vllm.model.real_layers import install_real_layers

        installers.append(partial(install_real_layers, architecture=hf_config_of(config)["architectures"][0]))
    elif layout.has_state:
        from cluster.subjects.vllm.model.mamba import install_mamba

        installers.append(install_mamba)
    return installers
