# Prefill reuses the blocks of a write that has timed out and still runs. See docs/vllm-findings.md.
version: 2
fails:
  finding: race/block-reused-under-push-of-live-request
  releases: ['0.36']
runtime: sim
subject: vllm
model: tiny-dense
groups:
- {kind: full}
workers: {prefill: 1, decode: 1}
engine: {block_size: 4, blocks: 2, max_batched_tokens: 32}
transfer: {lease_s: 0.5}
vllm:
  kv_transfer_config:
    prefill: {kv_connector: MoRIIOConnector, kv_role: kv_producer}
    decode: {kv_connector: MoRIIOConnector, kv_role: kv_consumer}
proxy: {like: careful}
workload:
  requests:
  - prompt_token_ids: [0, 1, 4, 3, 3, 5]
    max_tokens: 1
    at_ms: 0
  - prompt_token_ids: [2, 4, 1, 1, 2, 0]
    max_tokens: 1
    at_ms: 0
faults:
- {kind: stall, when: loading, request: 0, target: transfer, worker: prefill, ms: 750}
cost:
  prefill_ms: [3, 0, 0]
  decode_ms: [3, 0, 0]
  latency_ms: 1
