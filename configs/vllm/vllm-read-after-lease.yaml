version: 2
fails:
  title: NIXL reads another request's KV when decode stalls for longer than the lease
  severity: other-request-kv
  finding: content/loaded-after-lease-ended
  releases: ['0.31', '0.33', '0.34']
  fixed_in: '0.35'
  needs: NIXL, and a decode worker that stalls for longer than the lease.
  conditions: [NixlConnector, 'fault:stall|fault:pause']
  cause: >-
    The worker reads without asking whether the lease holds. 0.35 asks in `_is_remote_read_expired`
    (`nixl/pull_worker.py:131`).
runtime: sim
subject: vllm
model: tiny-dense
groups:
- {kind: window, window: 6}
engine: {block_size: 3, blocks: 9, steps_in_flight: 1}
transfer: {lease_s: 0.5}
proxy: {like: careful}
workload:
  requests:
  - prompt_token_ids: [3]
    max_tokens: 1
  - prompt_token_ids: [0, 6]
    max_tokens: 1
    at_ms: 5
  - prompt_token_ids: [3]
    max_tokens: 1
    at_ms: 700
faults:
- {kind: stall, when: handoff, request: 0, target: compute, ms: 900}
cost:
  prefill_ms: [3, 0, 0]
  decode_ms: [3, 0, 0]
  latency_ms: 1
