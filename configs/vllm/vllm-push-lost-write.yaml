version: 2
fails:
  title: With NIXL push, decode waits for ever for a write that failed
  severity: hang
  finding: progress/stuck-after-load
  releases: ['0.31', '0.33', '0.34', '0.35', '0.36']
  needs: NIXL push, and a write that fails or never comes.
  conditions:
  - NixlPushConnector
  - fault:transfer_fail|fault:library_error|fault:library_refusal|fault:kill|fault:disconnect
  cause: >-
    Only the prefill worker notes the failure (`nixl/push_worker.py:906`). Decode waits for ever, and its
    heartbeats keep the lease alive. The watchdog only logs (`nixl/push_scheduler.py:322`).
  lines_of: '0.35'
  threads: ['https://github.com/vllm-project/vllm/pull/50754']
runtime: sim
subject: vllm
model: tiny-dense
groups:
- {kind: full}
engine: {block_size: 4, blocks: 8, steps_in_flight: 1}
transfer: {lease_s: 0.5}
proxy: {like: careful}
workload:
  requests:
  - prompt_token_ids: [0]
    max_tokens: 1
faults:
- {kind: transfer_fail, when: loading, request: 0}
cost:
  prefill_ms: [3, 0, 0]
  decode_ms: [3, 0, 0]
  latency_ms: 1
vllm:
  kv_transfer_config:
    prefill: {kv_connector: NixlPushConnector, kv_role: kv_producer}
    decode: {kv_connector: NixlPushConnector, kv_role: kv_consumer}
