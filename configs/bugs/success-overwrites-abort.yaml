# Leaves an abort during a load to the load's completion, which then resumes the request.
# It fails the `outcome` check, and passes with --set 'bugs=[]'.
version: 2
runtime: sim
groups:
- {kind: private_window, window: 4}
engine: {block_size: 4, blocks: 10, steps_in_flight: 1}
transfer: {lease_s: 0.5}
workload:
  requests:
  - prompt_token_ids: [5]
    max_tokens: 2
faults:
- {kind: abort, when: loading, request: 0}
bugs: [success-overwrites-abort]
cost:
  prefill_ms: [3, 0, 0]
  decode_ms: [3, 0, 0]
  latency_ms: 1
