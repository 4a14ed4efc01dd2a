# Keeps a hit's rows by device block, so KV back from the offload tier gets the last tenant's.
# It fails the `experts` check, and passes with --set 'bugs=[]'.
version: 2
runtime: sim
model: tiny-moe
groups:
- {kind: window, window: 4}
- {kind: ring, window: 6}
workers: {colocated: 1}
engine: {block_size: 3, blocks: 12, steps_in_flight: 1, prefix_cache: false}
transfer: {lease_s: 0.5}
offload: {blocks: 64}
capture_experts: true
workload:
  requests:
  - prompt_token_ids: [1, 7, 2]
    max_tokens: 2
  - prompt_token_ids: [1, 7, 2, 0]
    max_tokens: 1
    at_ms: 1154
bugs: [experts-by-slot]
cost:
  prefill_ms: [3, 0, 0]
  decode_ms: [3, 0, 0]
  latency_ms: 1
