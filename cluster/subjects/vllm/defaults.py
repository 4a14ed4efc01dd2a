"""vLLM as its users run it, and how a scenario differs from that, in vLLM's own words."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from msgspec.structs import replace

from cluster.model.describe import describe
from cluster.protocol.config import Config
from cluster.protocol.ids import Role
from cluster.protocol.subject import Defaults, Setting
from cluster.subjects.hosted.node import LEASE_S
from cluster.subjects.limits import with_engine
from cluster.subjects.proxies import habits_beyond_example
from cluster.subjects.roles import by_role
from cluster.subjects.vllm.connector_search import (
    connector_options,
    has_small_store,
    with_large_stores,
    with_options_scaled_from,
)
from cluster.subjects.vllm.options import options_of, with_options
from cluster.subjects.vllm.serve_args import args_of, with_args
from cluster.subjects.vllm.transfer_config import (
    connectors_of,
    hand_off_connector,
    harness_for,
    real_proxies,
    settings_for,
)

_LEAST_BLOCK = 16  # that its attention backends for GPUs take
_IN_TOKENS = ("block_size", "prefix_match_unit")


class VllmDefaults(Defaults):
    step_tokens, running = "max_num_batched_tokens", "max_num_seqs"

    def block_sizes(self) -> tuple[int, ...]:
        from vllm.config import CacheConfig

        return CacheConfig.DEFAULT_BLOCK_SIZE, _LEAST_BLOCK

    def with_block_size(self, config: Config, size: int) -> Config:
        scaled = partial(_scaled, config.engine.block_size, size)
        grown = with_options_scaled_from(config, super().with_block_size(config, size))
        for scope, args in options_of(config).args.items():
            assert isinstance(args, dict)
            grown = with_args(grown, scope, **{key: scaled(args[key]) for key in _IN_TOKENS if key in args})
        kernel = options_of(config).kernel_block_size
        return with_options(grown, kernel_block_size=kernel and scaled(kernel))

    def least_pool(self, config: Config) -> int:
        """vLLM starts only if a request of `max_model_len` fits, with a spare block for each window."""
        engine, longest, blocks = config.engine, max_model_len(config), 0
        in_flight = engine.steps_in_flight * engine.max_batched_tokens
        for group in describe(config).layout.groups:
            fixed = {"full": longest, "ring": 1, "recurrent": (1 + engine.prefix_cache) * engine.block_size}
            held = fixed.get(group.kind) or min(group.window - 1 + in_flight, longest)
            blocks += -(-held // engine.block_size) + ("window" in group.kind)
        return blocks

    def clock_speed(self, config: Config) -> float:
        return LEASE_S / config.transfer.lease_s

    def timeouts(self, config: Config) -> dict[float, str]:
        settings = hand_off_connector(settings_for(config, "prefill"), config)
        words = "" if config.workers.colocated else harness_for(settings, config).lease_in_words(settings)
        return {LEASE_S: words or f"{LEASE_S} s"}

    def differences(self, config: Config) -> Iterator[Setting | str]:
        engine, options = config.engine, options_of(config)
        if engine.block_size < _LEAST_BLOCK:
            yield f"block_size: {engine.block_size}, which is less than any GPU backend takes"
        elif engine.block_size != self.block_sizes()[0]:
            yield Setting("block_size", engine.block_size)
        yield from [Setting("async_scheduling", False)] * (engine.steps_in_flight == 1)
        yield from [Setting("enable_prefix_caching", False)] * (not engine.prefix_cache)
        yield from [Setting("enable_return_routed_experts", True)] * config.capture_experts
        if engine.draft_tokens:
            yield Setting("speculative_config.num_speculative_tokens", engine.draft_tokens)
        if engine.max_context:
            yield "a request that reaches `max_model_len`"
        if any(each.priority for each in config.workload.requests or ()):
            yield Setting("scheduling_policy", "priority")
        if config.transfer.on_failure != "fail" and connectors_of(config):
            yield Setting("kv_load_failure_policy", config.transfer.on_failure)
        yield from by_role({role: _given(config, role) for role in config.rank_counts})
        if has_small_store(config):
            yield "load that fills the connector's store"
        if options.mixed_precision:
            yield "KV cache groups of different dtypes"
        if options.kernel_block_size:
            yield "an attention backend whose kernel blocks are smaller than `block_size`"
        if options.keeps_engine_id:
            yield "an `engine_id` that stays the same across a restart"
        yield from habits_beyond_example(config, real_proxies(config))

    def nearer(self, config: Config) -> Iterator[Config]:
        yield replace(config, transfer=replace(config.transfer, on_failure="fail"))
        yield with_engine(config, steps_in_flight=2)
        yield with_engine(config, prefix_cache=True)
        yield with_large_stores(config)


def max_model_len(config: Config) -> int:
    """A request that is read back is one token longer than it was, and the limit must not cut its drafts."""
    longest = max(
        max(map(len, each.all_prompts)) + each.max_tokens for each in config.workload.requests or ()
    )
    return config.engine.max_context or longest + 1 + config.engine.draft_tokens


def _scaled(old: int, new: int, tokens: int) -> int:
    """A part of a block stays a part that divides it."""
    if tokens >= old:
        return tokens * new // old
    return next(part for part in range(max(1, tokens * new // old), 0, -1) if new % part == 0)


def _given(config: Config, role: Role) -> dict[str, Any]:
    ranks = {"tensor_parallel_size": config.ranks.of(role)} if config.ranks.of(role) > 1 else {}
    return ranks | args_of(config, role) | connector_options(config, role)
