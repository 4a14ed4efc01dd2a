# Gives a freed state block to attention unzeroed, where its bytes lie under the mask.
# It fails the `zeroing` check, and passes with --set 'bugs=[]'.
version: 2
runtime: sim
groups:
- {kind: recurrent}
- {kind: full}
workers: {colocated: 1}
engine: {block_size: 2, blocks: 4, steps_in_flight: 1}
transfer: {lease_s: 0.5}
workload:
  requests:
  - prompt_token_ids: [4, 7, 2]
    max_tokens: 1
  - prompt_token_ids: [4]
    max_tokens: 1
bugs: [state-bytes-in-attention]
cost:
  prefill_ms: [3, 0, 0]
  decode_ms: [3, 0, 0]
  latency_ms: 1
