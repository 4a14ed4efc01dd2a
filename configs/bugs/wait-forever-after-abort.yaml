# Holds an aborted request's blocks for a confirmation that it never asked for.
# It fails the `leak` check, and passes with --set 'bugs=[]'.
version: 2
runtime: sim
groups:
- {kind: ring, window: 4}
engine: {block_size: 3, blocks: 26, steps_in_flight: 1}
transfer: {lease_s: 0.5}
workload:
  requests:
  - prompt_token_ids: [5]
    max_tokens: 2
faults:
- {kind: abort, when: loading, request: 0}
bugs: [wait-forever-after-abort]
cost:
  prefill_ms: [3, 0, 0]
  decode_ms: [3, 0, 0]
  latency_ms: 1
