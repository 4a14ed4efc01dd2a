version: 2
fails:
  title: With MoRIIO, decode waits for ever if a connection breaks
  severity: hang
  finding: progress/stuck-after-load
  releases: ['0.31', '0.33', '0.34', '0.35', '0.36']
  needs: MoRIIO's write mode, and a connection that breaks.
  conditions: [MoRIIOConnector, '!read_mode', 'fault:disconnect']
  cause: >-
    Prefill sends `write_done` once, and frees its blocks with no acknowledgement (`moriio_engine.py:888`).
    Decode has no timeout.
  lines_of: '0.36'
runtime: sim
subject: vllm
model: tiny-dense
engine: {block_size: 4, blocks: 8, steps_in_flight: 1}
transfer: {lease_s: 0.5}
proxy: {like: careful}
workload:
  requests:
  - prompt_token_ids: [0, 1, 2, 3, 4, 5]
    max_tokens: 1
faults:
- {kind: disconnect, when: loading, worker: prefill, request: 0}
cost:
  prefill_ms: [3, 0, 0]
  decode_ms: [3, 0, 0]
  latency_ms: 1
vllm:
  kv_transfer_config:
    prefill: {kv_connector: MoRIIOConnector, kv_role: kv_producer}
    decode: {kv_connector: MoRIIOConnector, kv_role: kv_consumer}
