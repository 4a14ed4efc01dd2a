"""SGLang's options that change how KV is allocated, cached or transferred: how each is drawn, or why not.

It has every option of disaggregation and of the hierarchical cache, and a test compares it with the source.
"""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from cluster.model.describe import describe
from cluster.protocol.config import Config
from cluster.protocol.ids import Role
from cluster.subjects.not_drawn import ADDRESS, HARDWARE, OWN_CODE, PARALLELISM, TIMEOUT
from cluster.subjects.sglang.arguments import (
    choices,
    has_silent_ranks,
    is_hybrid,
    is_optimistic,
    slices_heads,
)
from cluster.subjects.sglang.options import options_of

Scope = Role | Literal["all"]


class SetUp:
    """What an option's condition may ask about one role's worker."""

    def __init__(self, config: Config, role: Role) -> None:
        self.config, self.args = config, choices(config, role)
        self.env = options_of(config).env.of(role)
        self.disaggregated = role != "colocated"
        self.hybrid = is_hybrid(config)
        self.latent, self.slices_heads = describe(config).layout.latent, slices_heads(config)
        self.drafts = bool(config.engine.draft_tokens)
        self.window_pool = self.hybrid and not self.args.get("disable_hybrid_swa_memory")
        self.overlap = not self.args.get("disable_overlap_schedule")
        self.host_tier = bool(self.args.get("enable_hierarchical_cache"))
        self.mooncake = self.disaggregated and self.args.get("disaggregation_transfer_backend") != "nixl"
        self.late_allocation = self.args.get("disaggregation_decode_allocation_policy") == "prefill_complete"
        self.optimistic = is_optimistic(config)
        self.host_backup = self.args.get("disaggregation_decode_retraction_backup") == "host_pool"
        self.priorities = bool(self.args.get("enable_priority_scheduling"))
        self.joint_eviction = self.args.get("radix_eviction_policy") == "joint_lru"
        if role == "decode":
            self.radix = bool(self.args.get("disaggregation_decode_enable_radix_cache"))
        else:
            self.radix = not self.args.get("disable_radix_cache")


class Option(NamedTuple):
    name: str  # in capitals, an environment variable
    scopes: tuple[Scope, ...]  # each is drawn by itself; `all` is for what both ends must agree on
    values: tuple[Any, ...]  # other than the default
    applies: Callable[[SetUp], object] = lambda _: True  # it may ask only about options above it


_ALL: tuple[Scope, ...] = ("all",)
_EACH: tuple[Scope, ...] = ("prefill", "decode", "colocated")
_PREFILL: tuple[Scope, ...] = ("prefill",)
_DECODE: tuple[Scope, ...] = ("decode",)
_PREFILLING: tuple[Scope, ...] = ("prefill", "colocated")
_DECODING: tuple[Scope, ...] = ("decode", "colocated")
_ON, _OFF = (True,), (False,)
_MEGA = "SGLANG_ENABLE_NV_MEGA_RUNTIME_OPTIMIZATION"

OPTIONS = (
    # The transfer.
    Option("disaggregation_transfer_backend", _ALL, ("nixl",), lambda s: s.disaggregated),
    Option(
        "disaggregation_decode_allocation_policy",
        _ALL,
        ("prefill_complete",),
        lambda s: s.disaggregated and not (s.hybrid or s.config.offload.blocks or has_silent_ranks(s.config)),
    ),
    Option("disaggregation_enable_kv_checksum", _ALL, _ON, lambda s: s.disaggregated),
    Option("optimistic_prefill_attempts", _PREFILL, (1, 3)),
    Option("SGLANG_TEST_FORCE_OPTIMISTIC_PREFILL_RETRY_PROB", _PREFILL, (0.5, 1.0), lambda s: s.optimistic),
    Option("disaggregation_decode_extra_slots", _DECODE, (0, 1)),
    Option("disaggregation_decode_polling_interval", _DECODE, (2, 3)),
    Option("disaggregation_decode_first_token_stream", _DECODE, ("admission",)),
    Option("SGLANG_DISAGG_PREFILL_EARLY_SEND_CACHED_PREFIX", _PREFILL, _OFF),
    Option("SGLANG_DISAGGREGATION_QUEUE_SIZE", _PREFILL, (1, 2)),
    Option("SGLANG_DISAGGREGATION_MAX_HEADER_VER", ("prefill", "decode"), (0,)),
    Option("SGLANG_MOONCAKE_SEND_AUX_TCP", _ALL, _ON, lambda s: s.mooncake),
    Option("SGLANG_MOONCAKE_MAX_TRANSFER_BATCH_INDICES", _PREFILL, (1, 2), lambda s: s.mooncake),
    Option("SGLANG_FAILED_SESSION_PROBE_INTERVAL_S", _PREFILL, (1,), lambda s: s.mooncake),
    Option("SGLANG_ENABLE_FAILED_SESSION_PROBE", _PREFILL, _OFF, lambda s: s.mooncake),
    Option("SGLANG_DISAGGREGATION_THREAD_POOL_SIZE", _PREFILL, (8,), lambda s: s.mooncake),
    # The buffers that go with the first token.
    Option("disaggregation_max_top_logprobs_num", _ALL, (16,), lambda s: s.disaggregated),
    Option("SGLANG_DISAGG_CUSTOMIZED_INFO_MAX_BYTES", _ALL, (64,), lambda s: s.disaggregated),
    Option("SGLANG_ENABLE_DISAGG_SAMPLING_MASK", _ALL, _ON, lambda s: s.disaggregated),
    # The loops.
    Option("disable_overlap_schedule", _EACH, _ON, lambda s: s.config.engine.steps_in_flight > 1),
    Option("scheduler_recv_interval", _EACH, (2,)),
    Option("SGLANG_DISABLE_OVERLAP_AFTER_PREFILL", ("colocated",), _ON, lambda s: s.overlap),
    Option("SGLANG_ENABLE_DISAGG_DECODE_DEFERRED_PUBLISH", _DECODE, _OFF, lambda s: s.overlap),
    Option("SGLANG_ENABLE_DISAGG_PREFILL_CONTINUOUS_INPUT_POLLING", _PREFILL, _ON, lambda s: s.overlap),
    Option("SGLANG_DISAGG_PREFILL_POLL_TRANSFERS_WHILE_WAITING", _PREFILL, _ON, lambda s: s.overlap),
    Option(
        "SGLANG_DISAGG_PREFILL_POLL_HICACHE_WHILE_WAITING", _PREFILL, _ON, lambda s: s.overlap and s.host_tier
    ),
    Option(_MEGA, _DECODE, _ON, lambda s: s.overlap),
    Option("SGLANG_ENABLE_NV_MEGA_PDDEC_RUNTIME_OPTIMIZATION", _DECODE, _OFF, lambda s: s.env.get(_MEGA)),
    Option("SGLANG_FORCE_COARSE_WAR_BARRIER", _EACH, _ON, lambda s: s.overlap),
    Option("SGLANG_OPT_SCHEDULER_SHM_SYNC", _ALL, _OFF, lambda s: s.config.has_ranks),
    # The pools.
    Option("disable_hybrid_swa_memory", _ALL, _ON, lambda s: s.hybrid),
    Option(
        "enable_unified_memory",
        _ALL,
        _ON,
        lambda s: s.window_pool and not (s.slices_heads or s.drafts) and (s.mooncake or not s.disaggregated),
    ),
    Option("swa_full_tokens_ratio", _EACH, (0.6, 1.0), lambda s: s.window_pool),
    Option("SGLANG_SWA_EVICTION_INTERVAL", _EACH, (1, 2, 4), lambda s: s.window_pool),
    Option("SGLANG_OPT_RELEASE_PREFILL_SWA", _EACH, _ON, lambda s: s.window_pool),
    Option("SGLANG_OPT_UNIFIED_CACHE_FREE_OUT_OF_WINDOW_SLOTS", _EACH, _OFF, lambda s: s.window_pool),
    # The radix cache.
    Option("disaggregation_decode_enable_radix_cache", _DECODE, _ON, lambda s: not s.late_allocation),
    Option("disaggregation_decode_radix_cache_prompt_only", _DECODE, _ON, lambda s: s.radix),
    Option("radix_eviction_policy", _EACH, ("lfu", "slru", "priority", "joint_lru"), lambda s: s.radix),
    Option(
        "radix_eviction_policy_config",
        _EACH,
        ({"protected_threshold": 1},),
        lambda s: s.args.get("radix_eviction_policy") == "slru",
    ),
    Option("enable_session_radix_cache", _EACH, _ON, lambda s: s.radix and not s.joint_eviction),
    Option("SGLANG_UNIFIED_RADIX_TREE_CORE_BACKEND", _EACH, ("python",), lambda s: s.radix),
    # The host tier, which `offload.blocks` switches on.
    Option("hicache_write_policy", _EACH, ("write_back", "write_through_selective"), lambda s: s.host_tier),
    Option("hicache_io_backend", _EACH, ("direct",), lambda s: s.host_tier),
    Option("hicache_mem_layout", _EACH, ("layer_first", "page_first_direct"), lambda s: s.host_tier),
    Option("SGLANG_HICACHE_SKIP_HOST_DUPLICATE_RECLAIM", _EACH, _ON, lambda s: s.host_tier),
    # Admission and retraction.
    Option("enable_priority_scheduling", _ALL, _ON),
    Option("retraction_policy", _DECODING, ("priority",), lambda s: s.priorities),
    Option("schedule_policy", _PREFILLING, ("lpm", "lof", "shortest-prefill-first"), lambda s: s.radix),
    Option("schedule_policy", _PREFILLING, ("dfs-weight", "random", "hrrn"), lambda s: not s.priorities),
    Option("prefill_max_requests", _PREFILLING, (1, 2)),
    Option("enable_mixed_chunk", ("colocated",), _ON),
    Option("schedule_conservativeness", _DECODING, (0.1,)),
    Option("num_reserved_decode_tokens", _DECODE, (0, 4)),
    Option(
        "disaggregation_decode_retraction_backup",
        _DECODE,
        ("host_pool",),
        lambda s: not (s.priorities or s.latent),
    ),
    Option("disaggregation_decode_retraction_backup", _DECODE, ("cpu_tensor", "cpu_tensor", "none")),
    Option("hicache_ratio", _DECODE, (2.0,), lambda s: s.host_backup and not s.host_tier),
    Option("SGLANG_RETRACT_DECODE_STEPS", _DECODING, (1,)),
    Option("SGLANG_TEST_RETRACT", _DECODING, _ON),  # retracts without waiting for a full pool
    # Checks of its own state, which its CI runs with.
    Option("SGLANG_ENABLE_RUNNING_REQS_CHECK", _ALL, _ON),
    Option("SGLANG_ENABLE_TREE_CACHE_SANITY_CHECK", _ALL, _ON),
    Option("SGLANG_DEBUG_MEMORY_POOL", _ALL, _ON),
)

NOT_DRAWN = {
    "kvrig's own keys give it, and a hunt varies those": """
        disaggregation_mode disable_radix_cache enable_hierarchical_cache hicache_size
        hicache_host_memory_fraction""",
    "it is another name for `enable_unified_memory`, and works only with that": "enable_page_major_kv_layout",
    ADDRESS: "disaggregation_bootstrap_port",
    OWN_CODE: "radix_cache_backend",
    TIMEOUT: """
        SGLANG_DISAGGREGATION_BOOTSTRAP_TIMEOUT SGLANG_DISAGGREGATION_WAITING_TIMEOUT
        SGLANG_DISAGGREGATION_ZMQ_SEND_TIMEOUT SGLANG_DISAGGREGATION_ENGINE_INIT_TIMEOUT
        SGLANG_DISAGGREGATION_HEARTBEAT_INTERVAL SGLANG_DISAGGREGATION_HEARTBEAT_MAX_FAILURE
        SGLANG_DISAGGREGATION_DEFERRED_DECODE_KV_RELEASE_TIMEOUT
        SGLANG_DISAGGREGATION_PREFILL_RELEASE_DRAIN_TIMEOUT
        SGLANG_FAILED_SESSION_PROBE_MAX_INTERVAL_S SGLANG_FAILED_SESSION_IDLE_TIMEOUT_S""",
    HARDWARE: """
        disaggregation_ib_device SGLANG_DISAGGREGATION_BOOTSTRAP_LISTEN_BACKLOG
        SGLANG_DISAGGREGATION_ZMQ_MAX_SOCKETS SGLANG_DISAGGREGATION_NIXL_BACKEND
        SGLANG_DISAGGREGATION_NIXL_BACKEND_PARAMS SGLANG_MOONCAKE_CUSTOM_MEM_POOL
        SGLANG_MOONCAKE_TRANSFER_ENGINE MOONCAKE_PROTOCOL SGLANG_HICACHE_HOST_REGISTER_CHUNK_GB
        SGLANG_HICACHE_LOAD_BLOCK_QUOTA SGLANG_HICACHE_HOST_PARALLEL_ALLOC_THREADS SGLANG_HUGEPAGE_SIZE
        SGLANG_ENABLE_MLP_SYNC_METADATA_FILL""",
    PARALLELISM: """
        SGLANG_ENABLE_PP_PD_PREFILL_EARLY_SEND SGLANG_DISAGGREGATION_ALL_CP_RANKS_TRANSFER
        SGLANG_DISAGGREGATION_FORCE_QUERY_PREFILL_DP_RANK
        SGLANG_DISAGGREGATION_BOOTSTRAP_ENTRY_CLEANUP_INTERVAL SGLANG_DISAGG_STAGING_BUFFER
        SGLANG_DISAGG_STAGING_POOL_SIZE_MB SGLANG_PLB_SCATTER_DEFER SGLANG_PLB_SCATTER_CTAS
        SGLANG_STAGING_USE_TORCH""",
    "it needs a storage backend behind the host tier, and kvrig runs none": """
        disaggregation_decode_enable_offload_kvcache hicache_host_memory_mode hicache_storage_backend
        hicache_storage_backend_extra_config hicache_storage_prefetch_policy
        hicache_storage_prefetch_retry_poll_interval hicache_storage_prefetch_retry_max_attempts
        hicache_storage_key_scheme hicache_storage_head_partition hicache_storage_layer_partition
        SGLANG_HICACHE_DECODE_OFFLOAD_STRIDE SGLANG_HICACHE_BUFFER_ANCHOR_LOCK_CAP
        SGLANG_ENABLE_HICACHE_SWA_TAIL_ONLY_BACKUP SGLANG_HICACHE_HF3FS_CONFIG_PATH
        SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR SGLANG_HICACHE_FILE_BACKEND_MAX_SIZE
        SGLANG_HICACHE_FILE_BACKEND_EVICTION_RATIO SGLANG_HICACHE_FILE_BACKEND_MIN_FREE_SPACE
        SGLANG_HICACHE_FILE_BACKEND_ENABLE_METADATA_CACHE SGLANG_HICACHE_FILE_BACKEND_METADATA_TTL
        SGLANG_HICACHE_NIXL_BACKEND_STORAGE_DIR SGLANG_HICACHE_NIXL_BACKEND_PLUGIN
        SGLANG_HICACHE_NIXL_USE_DIRECT_IO SGLANG_HICACHE_MOONCAKE_CONFIG_PATH
        SGLANG_HICACHE_MOONCAKE_REUSE_TE SGLANG_HICACHE_MEMCACHE_CONFIG_PATH
        SGLANG_TEST_HICACHE_BACKEND_RANDOM_DELAY SGLANG_TEST_HICACHE_BACKEND_RANDOM_FAILURE""",
    "it puts another project's cache in place of the host tier, and kvrig has no stand-in for that": """
        enable_unified_cache_external_linker unified_cache_external_linker_backend
        unified_cache_external_linker_config enable_linker_mla_dedup enable_lmcache lmcache_config_file
        enable_flexkv flexkv_config_file""",
    "it needs an encoder, a draft server, sparse attention, engrams or a recurrent state": """
        encoder_only language_only language_model_only encoder_transfer_backend encoder_urls
        encoder_bootstrap_port encoder_register_urls enable_adaptive_dispatch_to_encoder
        decoupled_spec_bind_endpoint decoupled_spec_connect_endpoints decoupled_spec_rank decoupled_spec_role
        enable_hisparse hisparse_config enable_hi_engram hi_engram_config SGLANG_HICACHE_MAMBA_HOST_RATIO""",
    "it packs KV with a Triton kernel, which has no stand-in": """
        SGLANG_ENABLE_NIXL_KV_PACKING SGLANG_NIXL_KV_PACK_BUFFER_SIZE_MB""",
    "it replaces the HTTP server, and kvrig's driver stands for that": "SGLANG_RUST_SERVER",
    "a worker keeps its role in kvrig": "enable_pd_role_switch",
    "no transfer backend of SGLang's supports it": "disaggregation_decode_host_receive_threshold",
    "without it, SGLang is known to free pages under a write": """
        SGLANG_DISAGGREGATION_DEFERRED_DECODE_KV_RELEASE""",
    "it injects or reports faults for SGLang's own tests, and kvrig has its own": """
        SGLANG_IS_IN_CI SGLANG_TEST_DISAGG_FAILURE_PROB SGLANG_TEST_DISAGG_KV_CHECKSUM_MISMATCH_PROB
        SGLANG_TEST_HICACHE_H2D_DELAY_CYCLES""",
    "only the fixtures of SGLang's own tests read it": """
        SGLANG_TEST_PD_DISAGG_BACKEND SGLANG_TEST_PD_DISAGG_DEVICES SGLANG_TEST_PD_ROUTER_BINARY""",
    "SGLang reads it once, on import": "SGLANG_CLIP_MAX_NEW_TOKENS_ESTIMATION",
}
"""By reason, the names of the others."""
