# The offload tier stores only what was computed. The first request fails after 6 of its 16 tokens, so one
# block is stored, and the second request loads 4 tokens.
# To break it: --set 'bugs=[offload-partial-on-error]'
version: 2
runtime: sim
model: tiny-dense
workers: {colocated: 1}
engine: {block_size: 4, max_batched_tokens: 6, steps_in_flight: 1, prefix_cache: false}
offload: {blocks: 16}
workload:
  requests:
    - {prompt_token_ids: [1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16], max_tokens: 4}
    - {prompt_token_ids: [1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16], max_tokens: 4, at_ms: 500}
faults:
  - {kind: error, when: prefill, request: 0}
