# Frees an aborted request's blocks at once, so its load lands in the next owner's.
# It fails the `race` check, and passes with --set 'bugs=[]'.
version: 2
runtime: sim
groups:
- {kind: full}
engine: {block_size: 2, blocks: 9, steps_in_flight: 1}
transfer: {lease_s: 0.5}
workload:
  requests:
  - prompt_token_ids: [7]
    max_tokens: 2
faults:
- {kind: retry, when: loading, request: 0}
bugs: [free-on-abort-mid-load]
cost:
  prefill_ms: [3, 0, 0]
  decode_ms: [3, 0, 0]
  latency_ms: 1
