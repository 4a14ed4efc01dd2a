"""The lines of a short test that build the scheduler as the recorded engine had it."""

from collections.abc import Iterator
from dataclasses import fields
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
from cluster.subjects.vllm.export.scheduler_test.recording import LAYOUTS, Recording

_FIELD_OF = {"scheduling_policy": "policy"}  # where an engine argument has another name in the config
_LLAMAS_CONTEXT = 2048  # by default
_ONLY_FOR_WORKERS = {"distributed_executor_backend"}


def set_up(recording: Recording, literals: Literals, max_model_len: int) -> Iterator[Code]:
    scheduler = recording.scheduler
    config = scheduler.vllm_config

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
    # The constructor turns these off on a CPU, or where vLLM finds no platform.
    if config.scheduler_config.async_scheduling:
        yield "config.scheduler_config.async_scheduling = True"
    if len(scheduler.kv_cache_config.kv_cache_groups) > 1:
        yield "config.scheduler_config.disable_hybrid_kv_cache_manager = False"
    yield from _kv_cache(recording, literals)
    manager = literals.name("vllm.v1.structured_output", "StructuredOutputManager")
    sizes = {"block_size": scheduler.block_size}
    if scheduler.hash_block_size != scheduler.block_size:
        sizes["hash_block_size"] = scheduler.hash_block_size
    its_class = literals.of(type(scheduler))
    yield call(f"return {its_class}", "config", "kv_cache", f"{manager}(config)", **literals.each(sizes))


def _kv_cache(recording: Recording, literals: Literals) -> Iterator[Code]:
    """vLLM plans it from the layers, as it does at its start, since a fix may lie in that plan."""
    answers = dict(recording.executor_answers)
    layouts = answers.pop(LAYOUTS)
    ((method, by_rank),) = answers.items()
    layers = list({name: each for rank in by_rank for name, each in rank.items()}.values())
    kinds = [each for at, each in enumerate(layers) if each not in layers[:at]]
    specs = [getattr(each, "spec", each) for each in kinds]  # before 0.35, a layer has only a spec
    specs = [each for at, each in enumerate(specs) if each not in specs[:at]]
    unused = ["dcp_sharded"] * (recording.scheduler.dcp_world_size == 1)
    for at, spec in enumerate(specs):
        yield after_text(f"spec{at or ''} = ", literals.record(spec, unused))

    def written(layer: Any) -> Code:
        spec = f"spec{specs.index(getattr(layer, 'spec', layer)) or ''}"
        if not (policy := getattr(layer, "manager_config", None)):
            return spec
        settings = literals.each(needed_fields(policy.params))
        return call(f"{literals.of(policy.manager_cls)}.layer_config", spec, **settings)

    period = next(n for n in range(1, len(layers) + 1) if layers[:n] * (len(layers) // n) == layers)
    repeats = f" * {len(layers) // period}" * (period < len(layers))
    yield Bracketed("kinds = [", list(map(written, layers[:period])), f"]{repeats}")
    yield 'layers = {f"model.layers.{i}.attn": kind for i, kind in enumerate(kinds)}'
    yield "executor = Mock()"
    ranks = f" * {len(by_rank)}" * (len(by_rank) > 1)
    yield f"executor.{method}.return_value = [layers]{ranks}"
    yield after_text(f"executor.{LAYOUTS}.return_value = ", literals.of([each[:1] for each in layouts]))
    yield f"executor.determine_available_memory.return_value = [1 << 40]{ranks}"
    core = literals.name("vllm.v1.engine.core", "EngineCore")
    yield f"kv_cache = {core}._initialize_kv_caches(Mock(model_executor=executor), config)"
