# Exempts the new blocks of groups that the connector does not load.
# It fails the `zeroing` check, and passes with --set 'bugs=[]'.
version: 2
runtime: sim
groups:
- {kind: window, window: 9}
- {kind: ring, window: 4}
workers: {colocated: 1}
engine: {block_size: 3, blocks: 76, steps_in_flight: 1, prefix_cache: false}
transfer: {lease_s: 0.5}
offload: {blocks: 64}
workload:
  requests:
  - prompt_token_ids: [4, 5, 0]
    max_tokens: 1
  - prompt_token_ids: [4, 5, 0, 7]
    max_tokens: 1
    at_ms: 1452
bugs: [exempt-unloaded-groups]
cost:
  prefill_ms: [3, 0, 0]
  decode_ms: [3, 0, 0]
  latency_ms: 1
