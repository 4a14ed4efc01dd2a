# A retry pulls a hand-off a second time, and the first write's end frees the blocks under the second.
version: 2
fails:
  finding: race/block-reused-under-push-of-live-request
  releases: ['0.31', '0.33', '0.34', '0.35', '0.36']
runtime: sim
subject: vllm
model: tiny-dense
groups: [{kind: full}]
vllm:
  kv_transfer_config:
    prefill: {kv_connector: MooncakeConnector, kv_role: kv_producer}
    decode: {kv_connector: MooncakeConnector, kv_role: kv_consumer}
engine: {block_size: 4, blocks: 8, max_seqs: 4, max_batched_tokens: 16}
transfer: {on_failure: fail, lease_s: 0.5}
proxy: {like: careful}
workload:
  requests:
  - {prompt_token_ids: [2, 4, 3, 1, 2, 0, 4, 5, 1], max_tokens: 2}
  - {prompt_token_ids: [5, 1, 6, 0, 7, 3, 2, 2, 6, 4, 3, 1, 2, 0, 4, 5, 5, 1, 6, 0, 7, 3, 2, 2], max_tokens: 2, at_ms: 1}
faults:
- {kind: retry, when: loading, request: 0, ms: 20}
cost: {prefill_ms: [3, 0, 0], decode_ms: [3, 0, 0], latency_ms: 1}
