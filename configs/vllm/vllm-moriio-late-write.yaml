version: 2
fails:
  title: MoRIIO frees blocks that a timed-out write still reads
  severity: other-request-kv
  finding: race/block-reused-under-push-of-live-request
  releases: ['0.31', '0.33', '0.34', '0.35', '0.36']
  needs: MoRIIO's write mode, and a write that outlasts `transfer_timeout`.
  conditions:
  - MoRIIOConnector
  - '!read_mode'
  - fault:stall|fault:pause|fault:library_delay|fault:socket_delay|fault:delay|fault:abort|fault:evict
  cause: >-
    Prefill takes the timeout for a failure, and frees the blocks that the write still reads
    (`moriio_engine.py:436`). Decode is never told, so it does not use what arrives.
  lines_of: '0.36'
runtime: sim
subject: vllm
model: tiny-dense
groups:
- {kind: full}
workers: {prefill: 1, decode: 1}
engine: {block_size: 4, blocks: 7, max_batched_tokens: 6, steps_in_flight: 1}
transfer: {lease_s: 0.5}
vllm:
  kv_transfer_config:
    prefill: {kv_connector: MoRIIOConnector, kv_role: kv_producer}
    decode: {kv_connector: MoRIIOConnector, kv_role: kv_consumer}
proxy: {like: careful}
workload:
  requests:
  - prompt_token_ids: [4, 4, 6, 3, 5]
    max_tokens: 1
    at_ms: 0
  - prompt_token_ids: [1, 4, 6, 3, 5, 0, 4, 4, 7, 1, 4, 5, 7, 5, 1, 1, 4, 7, 6, 1, 0]
    max_tokens: 1
    at_ms: 700
faults:
- {kind: abort, when: loading, request: 0, ms: 1500}  # it holds the write for that long
cost:
  prefill_ms: [3, 0, 0]
  decode_ms: [3, 0, 0]
  latency_ms: 1
