# A failed load is recomputed from its first block, and the window of that block was never loaded.
version: 2
fails:
  finding: content/block-missing-after-load
  releases: ['0.31', '0.33', '0.34', '0.35', '0.36']
runtime: sim
subject: vllm
model: tiny-dense
groups: [{kind: window, window: 4}]
engine: {block_size: 4, blocks: 8}
transfer: {on_failure: recompute, lease_s: 0.5}
vllm:
  kv_transfer_config:
    prefill: {kv_connector: MooncakeConnector, kv_role: kv_producer}
    decode: {kv_connector: MooncakeConnector, kv_role: kv_consumer}
proxy: {like: careful}
workload:
  requests:
  - {prompt_token_ids: [1, 2, 3, 4, 5, 6, 7, 0, 2, 4], max_tokens: 1}
faults:
- {kind: transfer_fail, when: queued, request: 0}
cost: {prefill_ms: [3, 0, 0], decode_ms: [3, 0, 0], latency_ms: 1}
