# Takes any send completion to mean that its request is over, and frees a running request's blocks.
# It fails the `content` check, and passes with --set 'bugs=[]'.
version: 2
runtime: sim
groups:
- {kind: full}
- {kind: private_window, window: 9}
workers: {colocated: 1}
engine: {block_size: 4, blocks: 10, steps_in_flight: 1}
transfer: {lease_s: 0.5}
offload: {blocks: 64}
workload:
  requests:
  - prompt_token_ids: [4, 4, 7, 5, 2, 4, 6, 5, 7, 4, 5]
    max_tokens: 3
    at_ms: 7
  - prompt_token_ids: [5, 0, 4, 0]
    max_tokens: 2
    at_ms: 8
bugs: [free-live-on-send-completion]
cost:
  prefill_ms: [3, 0, 0]
  decode_ms: [3, 0, 0]
  latency_ms: 1
