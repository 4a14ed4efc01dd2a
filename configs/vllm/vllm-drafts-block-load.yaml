version: 2
fails:
  title: With speculative decoding, the longest prompt's load is never admitted
  severity: hang
  finding: progress/stuck-in-queue
  releases: ['0.33', '0.34', '0.35', '0.36']
  needs: An asynchronous load, drafts, and a pool that only just holds `max_model_len`. It needs no fault.
  conditions: [drafts, max_context]
  cause: >-
    A load is admitted only if a step of drafts fits beside the whole prompt (`scheduler.py:1637`). The check
    at start-up leaves that out, so the longest prompt waits for ever in an empty pool.
  lines_of: '0.36'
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
