# Tells an ended request's every hash, even of a block that its last sampled token fills.
# It fails the `publish` check, and passes with --set 'bugs=[]'.
version: 2
runtime: sim
model: tiny-moe
groups:
- {kind: full}
workers: {colocated: 1}
engine: {block_size: 4, blocks: 28, steps_in_flight: 1, prefix_cache: false}
transfer: {lease_s: 0.5}
capture_experts: true
workload:
  requests:
  - prompt_token_ids: [4, 3, 7]
    max_tokens: 1
bugs: [early-hashes-on-finish]
cost:
  prefill_ms: [3, 0, 0]
  decode_ms: [3, 0, 0]
  latency_ms: 1
