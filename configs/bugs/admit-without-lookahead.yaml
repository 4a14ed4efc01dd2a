# Reserves nothing past a load, so loads fill the pool and each then needs one more block.
# It fails the `progress` check, and passes with --set 'bugs=[]'.
version: 2
runtime: sim
groups:
- {kind: full}
- {kind: window, window: 8}
engine: {block_size: 4, blocks: 8, steps_in_flight: 1}
transfer: {lease_s: 0.5}
workload:
  requests:
  - prompt_token_ids: [0, 0, 0, 6, 6, 0, 7]
    max_tokens: 7
    at_ms: 7
  - prompt_token_ids: [5, 5, 1, 7]
    max_tokens: 2
    at_ms: 7
bugs: [admit-without-lookahead]
cost:
  prefill_ms: [3, 0, 0]
  decode_ms: [3, 0, 0]
  latency_ms: 1
