# A look-up pins, and a request that the local hit serves in full never unpins.
# It fails the `leak` check, and passes with --set 'bugs=[]'.
version: 2
runtime: sim
groups:
- {kind: window, window: 4}
workers: {colocated: 1}
engine: {block_size: 3, blocks: 26, steps_in_flight: 1}
transfer: {lease_s: 0.5}
offload: {blocks: 16}
workload:
  requests:
  - prompt_token_ids: [7, 6, 5, 4]
    max_tokens: 1
    at_ms: 150
  - prompt_token_ids: [7, 6, 5]
    max_tokens: 1
bugs: [lookup-pin-leak]
cost:
  prefill_ms: [3, 0, 0]
  decode_ms: [3, 0, 0]
  latency_ms: 1
