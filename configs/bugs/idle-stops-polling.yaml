# Stops polling once it has no requests, and so never sees the frees that it still waits for.
# It fails the `leak` check, and passes with --set 'bugs=[]'.
version: 2
runtime: sim
groups:
- {kind: full}
workers: {colocated: 1}
engine: {block_size: 2, blocks: 10, steps_in_flight: 1}
transfer: {lease_s: 0.5}
offload: {blocks: 64}
workload:
  requests:
  - prompt_token_ids: [0]
    max_tokens: 2
faults:
- {kind: drop, when: decode, request: 0, target: completion}
bugs: [idle-stops-polling]
cost:
  prefill_ms: [3, 0, 0]
  decode_ms: [3, 0, 0]
  latency_ms: 1
