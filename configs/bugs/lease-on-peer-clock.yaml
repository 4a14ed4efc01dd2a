# Judges a lease by comparing the prefill worker's timestamp with its own clock.
# It fails the `outcome` check, and passes with --set 'bugs=[]'.
version: 2
runtime: sim
groups:
- {kind: full}
engine: {block_size: 3, blocks: 8, steps_in_flight: 1}
transfer: {on_failure: fail, lease_s: 0.5}
workload:
  requests:
  - prompt_token_ids: [7]
    max_tokens: 2
faults:
- {kind: evict, when: loading, request: 0, ms: 750.0}
bugs: [lease-on-peer-clock]
cost:
  prefill_ms: [3, 0, 0]
  decode_ms: [3, 0, 0]
  latency_ms: 1
