# Tears a request's capture down as it ends, while a step in flight still has rows for it.
# It fails the `crash` check, and passes with --set 'bugs=[]'.
version: 2
runtime: sim
model: tiny-moe
groups:
- {kind: ring, window: 7}
workers: {colocated: 1}
engine: {block_size: 2, blocks: 33}
transfer: {lease_s: 0.5}
capture_experts: true
workload:
  requests:
  - prompt_token_ids: [2]
    max_tokens: 6
    stop_token_ids: [1]
bugs: [early-capture-teardown]
cost:
  prefill_ms: [3, 0, 0]
  decode_ms: [3, 0, 0]
  latency_ms: 1
