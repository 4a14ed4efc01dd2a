# Frees a finished request's blocks while a step planned ahead still writes them.
# It fails the `race` check, and passes with --set 'bugs=[]'.
version: 2
runtime: sim
groups:
- {kind: full}
- {kind: ring, window: 7}
engine: {block_size: 2, blocks: 22, prefix_cache: false}
transfer: {lease_s: 0.5}
workload:
  requests:
  - prompt_token_ids: [4, 5, 4, 5]
    max_tokens: 3
    stop_token_ids: [7]
  - prompt_token_ids: [4, 5]
    max_tokens: 2
  - prompt_token_ids: [1, 6, 5, 1, 3, 4, 4, 4, 2, 6]
    max_tokens: 2
bugs: [free-before-step-ends]
cost:
  prefill_ms: [3, 0, 0]
  decode_ms: [3, 0, 0]
  latency_ms: 1
