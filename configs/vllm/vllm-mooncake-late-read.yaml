# A read that times out is not cancelled, and goes on into blocks that the next request was given.
# See docs/vllm-findings.md.
version: 2
fails:
  finding: race/block-reused-under-load
  releases: ['0.36']
runtime: sim
subject: vllm
model: tiny-dense
engine: {block_size: 4, blocks: 2, steps_in_flight: 1}
transfer: {lease_s: 0.5}
proxy: {like: careful}
workload:
  requests:
  - prompt_token_ids: [5]
    max_tokens: 1
  - prompt_token_ids: [5, 0, 2, 7, 1, 4, 7]
    max_tokens: 1
faults:
- {kind: abort, when: loading, request: 0, ms: 1500}
cost:
  prefill_ms: [3, 0, 0]
  decode_ms: [3, 0, 0]
  latency_ms: 1
vllm:
  kv_transfer_config:
    prefill: {kv_connector: MooncakePullConnector, kv_role: kv_producer}
    decode: {kv_connector: MooncakePullConnector, kv_role: kv_consumer}
