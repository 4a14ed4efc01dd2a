# Frees window blocks by the scheduled count, under a step that still reads them.
# It fails the `race` check, and passes with --set 'bugs=[]'.
version: 2
runtime: sim
groups:
- {kind: window, window: 5}
workers: {colocated: 1}
engine: {block_size: 3, blocks: 5}
transfer: {lease_s: 0.5}
offload: {blocks: 4}
workload:
  requests:
  - prompt_token_ids: [3, 0, 2]
    max_tokens: 1
  - prompt_token_ids: [4, 0, 4, 7, 6, 3, 6, 1, 4, 3, 1, 1]
    max_tokens: 2
    at_ms: 4
  - prompt_token_ids: [3, 0, 2, 5]
    max_tokens: 1
    at_ms: 4
bugs: [early-window-trim]
cost:
  prefill_ms: [3, 0, 0]
  decode_ms: [3, 0, 0]
  latency_ms: 1
