version: 2
fails:
  title: With NIXL push, decode waits for ever if its registration is not sent
  severity: hang
  finding: progress/stuck-in-queue
  releases: ['0.31', '0.33', '0.34', '0.35', '0.36']
  needs: NIXL push, and a `send_notif` that raises.
  conditions: [NixlPushConnector, 'fault:library_refusal|fault:library_error']
  cause: >-
    Decode logs that its registration was not sent, and neither sends it again nor fails the load
    (`nixl/push_worker.py:422`). The watchdog only logs.
  lines_of: '0.36'
runtime: sim
subject: vllm
model: tiny-dense
engine: {block_size: 4, blocks: 8, steps_in_flight: 1}
transfer: {lease_s: 0.5}
proxy: {like: careful}
workload:
  requests:
  - prompt_token_ids: [0]
    max_tokens: 1
faults:
- {kind: library_refusal, target: notify, request: 0, for_ms: 20}
cost:
  prefill_ms: [3, 0, 0]
  decode_ms: [3, 0, 0]
  latency_ms: 1
vllm:
  kv_transfer_config:
    prefill: {kv_connector: NixlPushConnector, kv_role: kv_producer}
    decode: {kv_connector: NixlPushConnector, kv_role: kv_consumer}
