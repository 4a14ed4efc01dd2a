version: 2
fails:
  title: With a sliding window, LMCache stores blocks that vLLM has already reused
  severity: wrong-kv
  finding: race/forward-beside-own-store
  releases: ['0.31', '0.33']
  needs: >-
    `LMCacheMPConnector` and a sliding window. It needs no fault.
  conditions: [LMCacheMPConnector, window]
  cause: >-
    Nothing pins the blocks of a store (`lmcache_mp_connector.py:1020`). vLLM frees those that leave the
    window, and the store reads what comes next.
runtime: sim
subject: vllm
model: tiny-dense
groups: [{kind: window, window: 8}]
workers: {colocated: 1}
vllm:
  kv_transfer_config:
    colocated: {kv_connector: LMCacheMPConnector, kv_role: kv_both}
engine: {block_size: 4, blocks: 5, max_seqs: 4, max_batched_tokens: 4}
transfer: {on_failure: fail, lease_s: 0.5}
workload:
  requests:
  - {prompt_token_ids: [2, 4, 3, 1, 2, 0, 4, 5, 1, 5, 1, 6, 0, 7, 3, 2, 2, 6, 2, 4, 3, 1, 2, 0], max_tokens: 1}
faults:
- {kind: stall, when: prefill, request: 0, target: transfer, ms: 20}
cost: {prefill_ms: [3, 0, 0], decode_ms: [3, 0, 0], latency_ms: 1}
