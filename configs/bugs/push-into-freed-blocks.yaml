# Frees an aborted request's blocks while the prefill worker may still write them.
# It fails the `race` check, and passes with --set 'bugs=[]'.
version: 2
runtime: sim
groups:
- {kind: ring, window: 2}
engine: {block_size: 3, blocks: 26, steps_in_flight: 1}
transfer: {mode: push, lease_s: 0.5}
workload:
  requests:
  - prompt_token_ids: [7]
    max_tokens: 2
faults:
- {kind: retry, when: loading, request: 0}
bugs: [push-into-freed-blocks]
cost:
  prefill_ms: [3, 0, 0]
  decode_ms: [3, 0, 0]
  latency_ms: 1
