# Trusts what it read, so a read after the lease has gone serves another request's KV.
# It fails the `content` check, and passes with --set 'bugs=[]'.
version: 2
runtime: sim
groups:
- {kind: ring, window: 7}
engine: {block_size: 2, blocks: 57, steps_in_flight: 1, prefix_cache: false}
transfer: {lease_s: 0.5}
workload:
  requests:
  - prompt_token_ids: [1]
    max_tokens: 2
  - prompt_token_ids: [1, 3, 7, 1, 7, 1, 5, 2, 5]
    max_tokens: 1
    at_ms: 900
faults:
- {kind: pause, when: queued, request: 0, worker: decode, ms: 900}
bugs: [unconfirmed-lease]
cost:
  prefill_ms: [3, 0, 0]
  decode_ms: [3, 0, 0]
  latency_ms: 1
