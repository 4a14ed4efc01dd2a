version: 2
fails:
  title: NIXL reads another request's KV after a pause in the middle of a handshake
  severity: other-request-kv
  finding: content/loaded-after-lease-ended
  releases: ['0.31', '0.33', '0.34', '0.35', '0.36']
  needs: >-
    NIXL pull, and a decode process that is paused for a little longer than the lease, between sending a
    handshake and reading its reply.
  conditions: [NixlConnector, 'fault:pause']
  cause: >-
    Decode takes prefill's clock to have been read half-way through the round trip, however long that was
    (`nixl/base_worker.py:1125`). From then on, each of that worker's leases seems to last longer by half the
    pause. Before 0.35 it does not check the lease at all.
  lines_of: '0.36'
runtime: sim
subject: vllm
model: tiny-dense
groups:
- {kind: full}
engine: {block_size: 3, blocks: 2, steps_in_flight: 1}
transfer: {lease_s: 0.5}
proxy: {like: careful}
workload:
  requests:
  - prompt_token_ids: [3, 4]
    max_tokens: 1
  - prompt_token_ids: [0, 6, 1, 2]
    max_tokens: 1
    at_ms: 700
faults:
- {kind: pause, when: handoff, request: 0, ms: 750}
cost:
  prefill_ms: [3, 0, 0]
  decode_ms: [3, 0, 0]
  latency_ms: 1
