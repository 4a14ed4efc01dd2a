version: 2
fails:
  title: When the decode leg is sent twice, Mooncake frees blocks that a write still reads
  severity: other-request-kv
  finding: race/block-reused-under-push-of-live-request
  releases: ['0.31', '0.33', '0.34', '0.35', '0.36']
  needs: >-
    Mooncake, and a decode leg that is sent again with the same `transfer_id` while the first write runs. A
    service mesh does so behind any proxy. Mooncake's example proxy and llm-d do not retry themselves.
  conditions: [MooncakeConnector, 'fault:retry']
  cause: >-
    The first write to end frees the blocks, though the other is still `sending`
    (`mooncake_connector.py:2028`).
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
transfer: {on_failure: fail, lease_s: 0.5}
proxy: {like: careful}
workload:
  requests:
  - {prompt_token_ids: [2, 4, 3, 1, 2, 0, 4, 5, 1], max_tokens: 2}
  - {prompt_token_ids: [5, 1, 6, 0, 7, 3, 2, 2, 6, 4, 3, 1, 2, 0, 4, 5, 5, 1, 6, 0, 7, 3, 2, 2], max_tokens: 2, at_ms: 1}
faults:
- {kind: retry, when: loading, request: 0, ms: 20}
cost: {prefill_ms: [3, 0, 0], decode_ms: [3, 0, 0], latency_ms: 1}
