# Lets each rank judge for itself when a load is in, so the slowest starts the request a step late.
# It fails the `ranks` check, and passes with --set 'bugs=[]'.
version: 2
runtime: sim
groups:
- {kind: recurrent}
ranks: {decode: 2}
engine: {block_size: 3, blocks: 14, steps_in_flight: 1}
transfer: {lease_s: 0.5}
workload:
  requests:
  - prompt_token_ids: [4]
    max_tokens: 2
bugs: [ranks-disagree]
cost:
  prefill_ms: [3, 0, 0]
  decode_ms: [3, 0, 0]
  latency_ms: 1
