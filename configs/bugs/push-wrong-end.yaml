# After a partial hit on the decode side, pushes the head of its block list instead of the tail.
# It fails the `content` check, and passes with --set 'bugs=[]'.
version: 2
runtime: sim
groups:
- {kind: private_window, window: 8}
engine: {block_size: 3, blocks: 14, steps_in_flight: 1}
transfer: {mode: push, lease_s: 0.5}
workload:
  requests:
  - prompt_token_ids: [5, 7, 3, 2, 3, 1, 2, 7, 1, 1]
    max_tokens: 2
bugs: [push-wrong-end]
cost:
  prefill_ms: [3, 0, 0]
  decode_ms: [3, 0, 0]
  latency_ms: 1
