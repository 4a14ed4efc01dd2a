"""Sizes a simulated run from its model and GPU, and refuses one that could never fit or finish."""

from collections import Counter
from collections.abc import Sequence

from msgspec.structs import replace

from cluster.engine.kv.groups import blocks_needed
from cluster.protocol.config import FROM_GPU, MAX_BLOCKS, Config
from cluster.protocol.cost import Work, step_ms
from cluster.protocol.errors import InputError
from cluster.protocol.ids import Role
from cluster.protocol.layout import Layout
from cluster.protocol.shape import Weights
from cluster.protocol.workload import MAX_REQUESTS, WorkItem

_MEMORY_SHARE = 0.9  # vLLM's `gpu_memory_utilization`
_ACTIVATIONS_PER_CHANNEL = 24  # bytes for each token of a step: about a dozen hidden states
_SIMULATED_BLOCKS = 50_000_000  # each takes the simulator about 50 bytes
_SIMULATED_ENGINES = 256
_LONGEST_REQUEST_DAYS = 30
_WEIGHT_BITS = {"bfloat16": 16, "fp8": 8, "fp4": 4.25}  # four-bit weights come with scales


def as_deployed(config: Config, layout: Layout) -> Layout:
    """With the weights at `cost.weight_dtype`. Raises `InputError` if the model cannot be shared as asked."""
    cost, shape = config.cost, layout.shape
    if shape is None:
        return layout
    for key in ("expert_parallel", "data_parallel_attention"):
        if getattr(cost, key) and not shape.experts:
            raise InputError(
                f"cost.{key}: {config.model} has no routed experts; add workers or ranks instead"
            )
    if bits := _WEIGHT_BITS.get(cost.weight_dtype):
        dense, routed = (
            Weights(part.parameters, round(part.parameters * bits / 8))
            for part in (shape.dense, shape.routed)
        )
        shape = replace(shape, dense=dense, routed=routed, eight_bit_math=bits < 16)
    return replace(layout, shape=shape)


def with_page_size(config: Config, layout: Layout, items: Sequence[WorkItem]) -> Layout:
    """The pool has one size of page, but a real model's groups differ in weight. So a page weighs the
    mean of those that hold this workload's prompts, and the bytes add up."""
    size, shape = layout.block_size, layout.shape
    if config.cost.kv_bytes_per_token:
        return replace(layout, page_bytes=config.cost.kv_bytes_per_token * size)
    if shape is None:
        return layout
    pages = weight = 0
    for tokens, requests in Counter(len(item.prompt) for item in items).items():
        held = {window: _blocks(tokens, window, size) for window in (g.window for g in layout.groups)}
        pages += requests * sum(1 if g.kind == "recurrent" else held[g.window] for g in layout.groups)
        kv = sum(_blocks(tokens, layers.window, size) * layers.token_bytes for layers in shape.attention)
        weight += requests * (kv * size + shape.state_bytes)
    return replace(layout, page_bytes=round(weight / pages)) if pages else layout


def _blocks(tokens: int, window: int, size: int) -> int:
    return -(-tokens // size) - (max(0, tokens - window + 1) // size if window else 0)


def gpu_blocks(config: Config, layout: Layout, role: Role) -> int:
    """How many blocks fit beside the weights on a worker's GPUs. Raises `InputError` if none does."""
    shape, gpu, split = layout.shape, config.cost.data_sheet, config.parallelism(role)
    assert shape and gpu
    ranks = split.ranks
    weight_bytes = shape.routed.bytes + (shape.weights.bytes - shape.routed.bytes) * split.replicas
    activations = config.engine.max_batched_tokens * shape.hidden * _ACTIVATIONS_PER_CHANNEL
    usable = gpu.memory_gib * 2**30 * _MEMORY_SHARE - activations
    on_a_rank = sum(layers.token_bytes_on_a_rank(split.attention_ranks) for layers in shape.attention)
    share = on_a_rank / shape.kv_bytes_per_token if on_a_rank else 1 / split.attention_ranks
    blocks = int((usable - weight_bytes / ranks) / (layout.page_bytes * share))
    if blocks < blocks_needed(layout, config.engine, 1, 1):
        raise InputError(
            f"ranks.{role}: the model's weights take {weight_bytes / 2**30:,.0f} GiB, and {ranks} of "
            f"these GPUs can spare {max(0, ranks * usable) / 2**30:,.0f} GiB; give it more ranks"
        )
    return min(blocks * split.replicas, MAX_BLOCKS)


def with_pool(config: Config, layout: Layout, role: Role | None = None) -> Config:
    """The config with a role's own `engine.blocks`, or with the smallest of any role."""
    if config.engine.blocks != FROM_GPU:
        return config
    roles = [role] if role else config.rank_counts
    blocks = min(gpu_blocks(config, layout, each) for each in roles)
    return replace(config, engine=replace(config.engine, blocks=blocks))


def worker_config(config: Config, layout: Layout, role: Role) -> Config:
    """One scheduler stands for all the data-parallel ranks, each of which has the engine's limits."""
    config, replicas = with_pool(config, layout, role), config.parallelism(role).replicas
    if replicas == 1:
        return config
    budget = config.engine.max_batched_tokens
    engine = replace(
        config.engine,
        max_seqs=config.engine.max_seqs * replicas,
        max_batched_tokens=budget * replicas,
        max_chunk_tokens=min(budget, config.engine.max_chunk_tokens or budget),
    )
    return replace(config, engine=engine)


def check_workers(config: Config) -> None:
    if config.runtime == "sim" and config.subject != "builtin":
        ranks = sum(map(config.ranks.of, config.workers.roles().values()))
        if ranks > _SIMULATED_ENGINES:
            raise InputError(
                f"workers, ranks: that is {ranks:,} ranks in all, and the simulator runs at most "
                f"{_SIMULATED_ENGINES} of {config.subject}'s in its one process"
            )


def check_request_count(requests: int) -> None:
    if requests > MAX_REQUESTS:
        raise InputError(
            f"workload.passes: {requests:,} requests are more than the limit of {MAX_REQUESTS:,}"
        )


def check_size(config: Config, layout: Layout, items: Sequence[WorkItem]) -> None:
    check_request_count(len(items) * config.workload.passes)
    if config.runtime != "sim":
        return
    blocks = 0
    for role, workers in Counter(config.workers.roles().values()).items():
        if config.cost.gpu:
            gpu_blocks(config, layout, role)  # the weights must fit, whoever sizes the pool
        blocks += workers * (with_pool(config, layout, role).engine.blocks + config.offload.blocks)
    if blocks > _SIMULATED_BLOCKS:
        raise InputError(
            f"engine.blocks, offload.blocks: the workers hold {blocks:,} blocks in all, and the simulator "
            f"takes {_SIMULATED_BLOCKS:,}; lower them, or raise engine.block_size"
        )
    if items:
        _check_duration(config, layout, max(items, key=lambda item: len(item.prompt) + item.max_tokens))


def _check_duration(config: Config, layout: Layout, item: WorkItem) -> None:
    """Timers tick through all of virtual time, so it is not free."""
    cost, prompt = config.cost, len(item.prompt)
    decoding = (item.max_tokens - 1) * step_ms(cost, Work(context=prompt, batch=1))
    moved_bytes = prompt / layout.block_size * layout.page_bytes
    parts_ms = {
        "latency_ms": cost.latency_ms,
        "link_gbps": moved_bytes * 8e-6 / cost.link_gbps
        if config.workers.prefill or config.offload.blocks
        else 0,
        "prefill_ms": step_ms(cost, Work(prompt, prompt**2)),
        "decode_ms": decoding,
    }
    key = max(parts_ms, key=parts_ms.__getitem__)
    if (days := parts_ms[key] / 86_400_000) > _LONGEST_REQUEST_DAYS:
        raise InputError(
            f"cost.{key}: at these costs one request would take {days:.3g} days, and the simulator allows "
            f"{_LONGEST_REQUEST_DAYS}"
        )
