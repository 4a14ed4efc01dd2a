# Confirms any lease that it once granted, even one that was already consumed.
# It fails the `completion` check, and passes with --set 'bugs=[]'.
version: 2
runtime: sim
groups:
- {kind: full}
engine: {block_size: 3, blocks: 6, steps_in_flight: 1}
transfer: {lease_s: 0.5}
workload:
  requests:
  - prompt_token_ids: [2]
    max_tokens: 2
faults:
- {kind: retry, when: handoff, request: 0}
bugs: [replayed-handoff]
cost:
  prefill_ms: [3, 0, 0]
  decode_ms: [3, 0, 0]
  latency_ms: 1
