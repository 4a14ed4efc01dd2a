# Stores a finished request's last block, though its last token has no KV.
# It fails the `publish` check, and passes with --set 'bugs=[]'.
version: 2
runtime: sim
groups:
- {kind: full}
workers: {colocated: 1}
engine: {block_size: 3, blocks: 5, steps_in_flight: 1}
transfer: {lease_s: 0.5}
offload: {blocks: 4}
workload:
  requests:
  - prompt_token_ids: [6, 7]
    max_tokens: 1
bugs: [store-last-sampled-token]
cost:
  prefill_ms: [3, 0, 0]
  decode_ms: [3, 0, 0]
  latency_ms: 1
