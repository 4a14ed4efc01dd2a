version: 2
fails:
  title: A Mooncake write that has timed out lands in blocks that are in use again
  severity: wrong-kv
  finding: race/forward-beside-own-load
  other_ids: [race/block-reused-under-load]
  releases: ['0.31', '0.33', '0.34', '0.35', '0.36']
  needs: Mooncake, and a write that outlasts `MC_TRANSFER_TIMEOUT`, which is 30 s.
  conditions:
  - MooncakeConnector
  - fault:stall|fault:pause|fault:library_delay|fault:socket_delay|fault:delay|fault:abort|fault:evict
  cause: >-
    Mooncake 0.3.13 returns a failure and cancels nothing: over TCP, bytes arrive afterwards. Both workers
    take the failure as final (`mooncake_connector.py:2008`), and use those blocks again.
  lines_of: '0.35'
runtime: sim
subject: vllm
model: tiny-dense
groups: [{kind: full}]
vllm:
  kv_transfer_config:
    prefill: {kv_connector: MooncakeConnector, kv_role: kv_producer}
    decode: {kv_connector: MooncakeConnector, kv_role: kv_consumer}
engine: {block_size: 4, blocks: 8, max_seqs: 4, max_batched_tokens: 16}
transfer: {on_failure: recompute, lease_s: 0.5}
proxy: {like: careful}
workload:
  requests:
  - {prompt_token_ids: [2, 4, 3, 1, 2, 0, 4, 5, 1], max_tokens: 2}
faults:
- {kind: stall, when: loading, request: 0, target: transfer, ms: 600}
cost: {prefill_ms: [3, 0, 0], decode_ms: [3, 0, 0], latency_ms: 1}
