"""The lines of a short test that build the scheduler as the recorded engine had it."""

from collections.abc import Iterator
from dataclasses import fields, replace
from typing import Any

from cluster.standins.folder import without_folder
from cluster.subjects.vllm.export.scheduler_test.literals import (
    Bracketed,
    Code,
    Literals,
    after_text,
    call,
    needed_fields,
)
from cluster.subjects.vllm.export.scheduler_test.recording import Recording

_FIELD_OF = {"scheduling_policy": "policy"}  # where an engine argument has another name in the config
_LLAMAS_CONTEXT = 2048  # by default
_ONLY_FOR_WORKERS = {"num_gpu_blocks_override", "distributed_executor_backend"}


def set_up(recording: Recording, literals: Literals, max_model_len: int) -> Iterator[Code]:
    scheduler = recording.scheduler
    config, cache = scheduler.vllm_config, scheduler.kv_cache_config

    def section(name: str, **keywords: Any) -> Code:
        return call(literals.name("vllm.config", name), **literals.each(keywords))

    def given(settings: Any) -> dict[str, Any]:
        names = [_FIELD_OF.get(name, name) for name in recording.arguments if name not in _ONLY_FOR_WORKERS]
        own = {each.name for each in fields(settings)}
        return {name: getattr(settings, name) for name in names if name in own}

    length = {"max_model_len": max_model_len}
    sections = {
        "model_config": "model",
        "device_config": section("DeviceConfig", device="cpu"),
        "cache_config": section("CacheConfig", **given(config.cache_config)),
        "scheduler_config": section(
            "SchedulerConfig", **given(config.scheduler_config) | length, is_encoder_decoder=False
        ),
    }
    if ranks := given(config.parallel_config):
        sections["parallel_config"] = section("ParallelConfig", **ranks)
    for name, kind in ("kv_transfer_config", "KVTransferConfig"), ("speculative_config", "SpeculativeConfig"):
        if settings := recording.arguments.get(name):
            sections[name] = section(kind, **without_folder(settings))
    llama: dict[str, Any] = {"architectures": ["LlamaForCausalLM"], "model_type": "llama"}
    if max_model_len > _LLAMAS_CONTEXT:
        llama["max_position_embeddings"] = max_model_len
    yield after_text("llama = ", literals.of(llama))
    yield '(tmp_path / "config.json").write_text(json.dumps(llama))'
    model = literals.name("vllm.config", "ModelConfig")
    yield call(f"model = {model}", "str(tmp_path)", skip_tokenizer_init="True", **literals.each(length))
    yield call(f"config = {literals.name('vllm.config', 'VllmConfig')}", **sections)
    if config.scheduler_config.async_scheduling:
        yield "config.scheduler_config.async_scheduling = True  # a CPU turns it off"
    yield f"config.cache_config.num_gpu_blocks = {cache.num_blocks}"
    yield from _kv_cache(recording, literals)
    manager = literals.name("vllm.v1.structured_output", "StructuredOutputManager")
    sizes = {"block_size": scheduler.block_size}
    if scheduler.hash_block_size != scheduler.block_size:
        sizes["hash_block_size"] = scheduler.hash_block_size
    kind = literals.of(type(scheduler))
    yield call(f"return {kind}", "config", "kv_cache", f"{manager}(config)", **literals.each(sizes))


def _kv_cache(recording: Recording, literals: Literals) -> Iterator[Code]:
    """One layer stands for each group. Only a store asks how many bytes a block has."""
    cache, specs, groups = recording.scheduler.kv_cache_config, list[Any](), []
    unused = ["dcp_sharded"] * (recording.scheduler.dcp_world_size == 1)

    def named(spec: Any) -> str:
        specs.extend([spec] * (spec not in specs))
        return f"spec{specs.index(spec) or ''}"

    layers = {group.layer_names[0]: f"layer.{at}" for at, group in enumerate(cache.kv_cache_groups)}
    for group, (layer, name) in zip(cache.kv_cache_groups, layers.items(), strict=True):
        if policy := getattr(group, "manager_config", None):  # from 0.35
            manager = f"{literals.of(policy.manager_cls)}.config"
            written = {
                "kv_cache_specs": f'{{"{name}": {named(group.kv_cache_specs[layer])}}}',
                "manager_config": call(manager, **literals.each(needed_fields(policy.params))),
            }
        else:
            written = {"layer_names": f'["{name}"]', "kv_cache_spec": named(group.kv_cache_spec)}
        groups.append(literals.record(group, unused, positional=2, **written))
    for spec in specs:
        yield after_text(f"{named(spec)} = ", literals.record(spec, unused))
    if stages := getattr(cache, "pipeline_stages", None):
        kept = [frozenset(layers[each] for each in stage.layers & layers.keys()) for stage in stages]
        stages = tuple(replace(stage, layers=names) for stage, names in zip(stages, kept, strict=True))
        cache = replace(cache, pipeline_stages=stages)
    yield Bracketed("groups = [", groups, "]")
    written = {"kv_cache_groups": "groups"} | ({} if recording.stores else {"kv_cache_tensors": "[]"})
    without = ["pipeline_stages", "kv_cache_layout"] * (not recording.stores)
    yield after_text("kv_cache = ", literals.record(cache, without, positional=3, **written))
