# Refuses a request and never tells the prefill worker, whose lease must time out.
# It fails the `leak` check, and passes with --set 'bugs=[]'.
version: 2
runtime: sim
groups:
- {kind: ring, window: 2}
engine: {block_size: 4, blocks: 28, steps_in_flight: 1}
transfer: {lease_s: 0.5}
workload:
  requests:
  - prompt_token_ids: [3]
    max_tokens: 2
faults:
- {kind: reject, when: handoff, request: 0}
bugs: [reject-without-release]
cost:
  prefill_ms: [3, 0, 0]
  decode_ms: [3, 0, 0]
  latency_ms: 1
