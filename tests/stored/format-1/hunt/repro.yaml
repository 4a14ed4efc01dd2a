version: 1
runtime: sim
groups:
- {kind: window, window: 9}
- {kind: ring, window: 2}
engine: {block_size: 3, blocks: 10, steps_in_flight: 1}
transfer: {lease_s: 0.5}
workload:
  requests:
  - prompt_token_ids: [0, 7]
    max_tokens: 2
  - prompt_token_ids: [0, 7, 4]
    max_tokens: 2
    at_ms: 131
bugs: [zero-by-token-range]
cost:
  prefill_ms: [3, 0, 0]
  decode_ms: [3, 0, 0]
  latency_ms: 1
