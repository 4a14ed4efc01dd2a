version: 2
fails:
  title: NIXL reads another request's KV when heartbeats are lost
  severity: other-request-kv
  finding: content/loaded-after-lease-ended
  releases: ['0.31', '0.33', '0.34', '0.35', '0.36']
  needs: NIXL pull, heartbeats that are lost with no error, and a read that ends after the lease.
  conditions: [NixlConnector, 'fault:drop|fault:library_error|fault:library_refusal|fault:delay']
  cause: >-
    Decode counts a heartbeat as a renewal once it is sent (`nixl/base_worker.py:3922`), and nothing confirms
    it. So it accepts a read of blocks that prefill has given to another request. Before 0.35 it does not
    check the lease at all.
  lines_of: '0.35'
runtime: sim
subject: vllm
model: tiny-dense
groups: [{kind: full}]
vllm:
  kv_transfer_config:
    prefill: {kv_connector: NixlConnector, kv_role: kv_producer}
    decode: {kv_connector: NixlConnector, kv_role: kv_consumer}
engine: {block_size: 4, blocks: 3, steps_in_flight: 1}
transfer: {lease_s: 0.5}
proxy: {like: careful}
workload:
  requests:
  - {prompt_token_ids: [5, 2, 5, 6, 2, 3, 0, 0, 7, 5, 0], max_tokens: 1}
  - {prompt_token_ids: [1, 4, 3, 7, 1, 6, 2, 4, 3, 6, 6], max_tokens: 1, at_ms: 1000}
faults:
- {kind: evict, when: loading, request: 0, ms: 1500}  # it holds the read up
- {kind: drop, when: loading, request: 0, target: heartbeat}
cost: {prefill_ms: [3, 0, 0], decode_ms: [3, 0, 0], latency_ms: 1}
