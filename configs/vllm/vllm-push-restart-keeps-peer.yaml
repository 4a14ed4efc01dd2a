version: 2
fails:
  title: After prefill restarts, NIXL push goes on registering with the dead worker
  severity: hang
  finding: progress/stuck-in-queue
  releases: ['0.31', '0.33', '0.34', '0.35', '0.36']
  needs: NIXL push, and a worker that comes back under its `engine_id`.
  conditions: [NixlPushConnector, keeps_engine_id, 'fault:kill']
  cause: >-
    Only pull mode drops a peer that has gone (`nixl/base_worker.py:3174`). Every later registration goes to
    the dead agent, and is lost as in `vllm-push-lost-registration`.
  lines_of: '0.36'
runtime: sim
subject: vllm
model: tiny-dense
groups:
- {kind: full}
workers: {prefill: 1, decode: 1}
engine: {block_size: 4, blocks: 24, max_batched_tokens: 32}
transfer: {lease_s: 0.5}
vllm:
  keeps_engine_id: true
  kv_transfer_config:
    prefill: {kv_connector: NixlPushConnector, kv_role: kv_producer}
    decode: {kv_connector: NixlPushConnector, kv_role: kv_consumer}
proxy: {like: careful}
workload:
  requests:
  - prompt_token_ids: [0, 1, 4, 3, 3, 5]
    max_tokens: 2
    at_ms: 0
  - prompt_token_ids: [2, 4, 1, 1, 2, 0]
    max_tokens: 2
    at_ms: 400
faults:
- {kind: kill, when: decode, request: 0, worker: prefill}
cost:
  prefill_ms: [3, 0, 0]
  decode_ms: [3, 0, 0]
  latency_ms: 1
