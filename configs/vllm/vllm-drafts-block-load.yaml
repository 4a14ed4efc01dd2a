# A load reserves room for drafts that a pool of `max_model_len` lacks. See docs/vllm-findings.md.
version: 2
fails:
  finding: progress/stuck-in-queue
  releases: ['0.33', '0.34', '0.35', '0.36']
runtime: sim
subject: vllm
model: tiny-dense
groups:
- {kind: full}
workers: {prefill: 1, decode: 1}
engine: {block_size: 2, blocks: 4, steps_in_flight: 1, draft_tokens: 2, max_context: 8}
transfer: {lease_s: 0.5}
vllm:
  kv_transfer_config:
    prefill: {kv_connector: MoRIIOConnector, kv_role: kv_producer}
    decode: {kv_connector: MoRIIOConnector, kv_role: kv_consumer}
proxy: {like: careful}
workload:
  requests:
  - prompt_token_ids: [3, 3, 3, 4, 0, 1, 3]
    max_tokens: 1
    at_ms: 0
cost:
  prefill_ms: [3, 0, 0]
  decode_ms: [3, 0, 0]
  latency_ms: 1
