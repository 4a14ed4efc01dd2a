# Holds a store's blocks past a finish but not past a preemption, so they are handed out again.
# It fails the `race` check, and passes with --set 'bugs=[]'.
version: 2
runtime: sim
groups:
- {kind: window, window: 8}
workers: {colocated: 1}
engine: {block_size: 2, blocks: 6, max_batched_tokens: 4, steps_in_flight: 1}
transfer: {lease_s: 0.5}
offload: {blocks: 64}
workload:
  requests:
  - prompt_token_ids: [0, 0, 7, 5, 6]
    max_tokens: 1
faults:
- {kind: reset, when: prefill, request: 0}
bugs: [store-after-preempt]
cost:
  prefill_ms: [3, 0, 0]
  decode_ms: [3, 0, 0]
  latency_ms: 1
