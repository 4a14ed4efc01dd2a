# Exempts blocks by the loaded token range, which misses a private window and a ring.
# It fails the `race` check, and passes with --set 'bugs=[]'.
version: 2
runtime: sim
groups:
- {kind: ring, window: 9}
engine: {block_size: 4, blocks: 13, steps_in_flight: 1}
transfer: {lease_s: 0.5}
workload:
  requests:
  - prompt_token_ids: [3]
    max_tokens: 2
bugs: [zero-by-token-range]
cost:
  prefill_ms: [3, 0, 0]
  decode_ms: [3, 0, 0]
  latency_ms: 1
