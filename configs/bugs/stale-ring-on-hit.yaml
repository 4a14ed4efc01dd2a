# Rebuilds nothing after a prefix hit, so the ring does not hold the request's last tokens.
# It fails the `content` check, and passes with --set 'bugs=[]'.
version: 2
runtime: sim
groups:
- {kind: full}
- {kind: private_window, window: 9}
workers: {colocated: 1}
engine: {block_size: 4, blocks: 10, steps_in_flight: 1}
transfer: {lease_s: 0.5}
workload:
  requests:
  - prompt_token_ids: [5, 0, 4, 0]
    max_tokens: 1
  - prompt_token_ids: [5, 0, 4, 0, 3]
    max_tokens: 1
    at_ms: 3
bugs: [stale-ring-on-hit]
cost:
  prefill_ms: [3, 0, 0]
  decode_ms: [3, 0, 0]
  latency_ms: 1
