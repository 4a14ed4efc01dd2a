version: 2
fails:
  title: With Mamba layers, a synchronous load overdraws the pool and crashes the engine
  severity: crash
  finding: crash/ValueError-in-block_pool.get_new_blocks
  releases: ['0.35']
  fixed_in: '0.36'
  needs: Mamba layers with prefix caching, Offloading with `sync_load_budget_bytes`, and a full pool.
  conditions: [OffloadingConnector, mamba, sync_load_budget_bytes|synchronous]
  cause: >-
    The loaded state and the running one take a block each, and only one is counted
    (`v1/core/single_type_kv_cache_manager.py:2311`). The allocation then raises.
  lines_of: '0.35'
runtime: sim
subject: vllm
model: tiny-mamba
workers: {colocated: 1}
engine: {block_size: 4, blocks: 6, max_batched_tokens: 4, steps_in_flight: 1}
vllm:
  kv_transfer_config:
    colocated:
      kv_connector: OffloadingConnector
      kv_role: kv_both
      kv_connector_extra_config: {cpu_bytes_to_use: 262144, sync_load_budget_bytes: 1048576}
workload:
  requests:
  - {prompt_token_ids: [1, 2, 3, 4, 5, 6, 7, 0, 2], max_tokens: 1}
  - {prompt_token_ids: [7], max_tokens: 4, at_ms: 100}
  - {prompt_token_ids: [1, 2, 3, 4, 5, 6, 7, 0, 2], max_tokens: 1, at_ms: 101}
faults:
- {kind: evict, when: queued, request: 1}
cost: {prefill_ms: [3, 0, 0], decode_ms: [3, 0, 0], latency_ms: 1}
