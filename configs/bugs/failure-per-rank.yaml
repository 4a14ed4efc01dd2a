# Reports a transfer again for each rank's copy that fails.
# It fails the `completion` check, and passes with --set 'bugs=[]'.
version: 2
runtime: sim
groups:
- {kind: window, window: 7}
ranks: {decode: 2}
engine: {block_size: 3, blocks: 16, steps_in_flight: 1}
transfer: {lease_s: 0.5}
workload:
  requests:
  - prompt_token_ids: [5]
    max_tokens: 2
faults:
- {kind: transfer_fail, when: queued, request: 0}
bugs: [failure-per-rank]
cost:
  prefill_ms: [3, 0, 0]
  decode_ms: [3, 0, 0]
  latency_ms: 1
