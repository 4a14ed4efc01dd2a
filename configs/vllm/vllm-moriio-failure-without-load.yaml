version: 2
fails:
  title: With MoRIIO, a request that reaches decode late and loads nothing crashes the engine
  severity: crash
  finding: crash/AssertionError-in-scheduler._update_from_kv_xfer_finished
  releases: ['0.35', '0.36']
  needs: >-
    MoRIIO's write mode, and a request that reaches decode after `defer_timeout` and loads nothing, as under
    routed experts.
  conditions: [MoRIIOConnector, '!read_mode', experts]
  cause: >-
    Prefill's word that the write failed is reported as the end of a load (`moriio_connector.py:3351`), though
    the request is running, and that trips an assertion.
  lines_of: '0.36'
runtime: sim
subject: vllm
model: tiny-moe
capture_experts: true
groups:
- {kind: full}
workers: {prefill: 1, decode: 1}
engine: {block_size: 4, blocks: 24, max_batched_tokens: 32}
transfer: {lease_s: 0.5}
vllm:
  kv_transfer_config:
    prefill: {kv_connector: MoRIIOConnector, kv_role: kv_producer}
    decode: {kv_connector: MoRIIOConnector, kv_role: kv_consumer}
proxy: {like: careful}
workload:
  requests:
  - prompt_token_ids: [5]
    max_tokens: 4
    wants_experts: false
faults:
- {kind: pause, when: queued, request: 0, worker: decode, ms: 1500}
cost:
  prefill_ms: [3, 0, 0]
  decode_ms: [3, 0, 0]
  latency_ms: 1
