# Stores what is scheduled, without waiting for the forward pass that writes it.
# It fails the `publish` check, and passes with --set 'bugs=[]'.
version: 2
runtime: sim
groups:
- {kind: full}
workers: {colocated: 1}
engine: {block_size: 3, blocks: 28}
transfer: {lease_s: 0.5}
offload: {blocks: 64}
workload:
  requests:
  - prompt_token_ids: [0, 2, 3, 5, 1]
    max_tokens: 2
bugs: [store-before-compute]
cost:
  prefill_ms: [3, 0, 0]
  decode_ms: [3, 0, 0]
  latency_ms: 1
