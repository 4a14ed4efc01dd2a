# Slices heads as if ranks never outnumbered them, so four ranks get heads 0 1 0 1 and not 0 0 1 1.
# It fails the `content` check, and passes with --set 'bugs=[]'.
version: 2
runtime: sim
groups:
- {kind: full}
ranks: {prefill: 4}
engine: {block_size: 4, blocks: 4, steps_in_flight: 1}
transfer: {lease_s: 0.5}
workload:
  requests:
  - prompt_token_ids: [1]
    max_tokens: 2
bugs: [heads-not-replicated]
cost:
  prefill_ms: [3, 0, 0]
  decode_ms: [3, 0, 0]
  latency_ms: 1
