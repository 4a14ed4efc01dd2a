version: 2
fails:
  title: With LMCache, an abort during a load crashes the engine
  severity: crash
  finding: crash/AssertionError-in-scheduler._update_from_kv_xfer_finished
  releases: ['0.31', '0.33']
  needs: >-
    `LMCacheMPConnector`, and an abort during a load, its own or another connector's.
  conditions: [LMCacheMPConnector, 'fault:abort']
  cause: >-
    Every request that ends is reported as sent (`vllm_multi_process_adapter.py:2019`), which frees its blocks
    under the load. The load's report then trips an assertion.
  threads: ['https://github.com/LMCache/LMCache/pull/4939']
runtime: sim
subject: vllm
model: tiny-dense
groups: [{kind: full}]
workers: {colocated: 1}
vllm:
  kv_transfer_config:
    colocated: {kv_connector: LMCacheMPConnector, kv_role: kv_both}
engine: {block_size: 4, blocks: 8, prefix_cache: false, max_seqs: 4, max_batched_tokens: 16}
transfer: {on_failure: fail, lease_s: 0.5}
workload:
  requests:
  - {prompt_token_ids: [2, 4, 3, 1, 2, 0, 4, 5, 1], max_tokens: 2}
  - {prompt_token_ids: [2, 4, 3, 1, 2, 0, 4, 5, 1], max_tokens: 2, at_ms: 200}
  - {prompt_token_ids: [5, 1, 6], max_tokens: 2, at_ms: 300}
faults:
- {kind: abort, when: loading, request: 1}
cost: {prefill_ms: [3, 0, 0], decode_ms: [3, 0, 0], latency_ms: 1}
