# Leaves the blocks that a failed load did not fill as it found them.
# It fails the `zeroing` check, and passes with --set 'bugs=[]'.
version: 2
runtime: sim
groups:
- {kind: full}
engine: {block_size: 3, blocks: 6, steps_in_flight: 1, prefix_cache: false}
transfer: {lease_s: 0.5}
workload:
  requests:
  - prompt_token_ids: [0, 1, 6, 6]
    max_tokens: 2
faults:
- {kind: transfer_fail, when: loading, request: 0}
bugs: [no-rezero-after-failed-load]
cost:
  prefill_ms: [3, 0, 0]
  decode_ms: [3, 0, 0]
  latency_ms: 1
