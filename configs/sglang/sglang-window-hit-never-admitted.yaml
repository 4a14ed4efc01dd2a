# An idle prefill worker waits for window slots that the request's own hit has locked. See docs/sglang-findings.md.
version: 2
fails:
  finding: outcome/unexplained-failure-after-failed-load
  releases: ['1.0']
runtime: sim
subject: sglang
model: tiny-dense
groups:
- {kind: full}
- {kind: window, window: 5}
engine: {block_size: 3, blocks: 14, max_batched_tokens: 6}
offload: {blocks: 64}
workload:
  concurrency: 1
  requests:
  - prompt_token_ids: [3, 0, 7, 4, 7, 0, 6, 4, 5, 1, 6, 7, 6, 7, 0, 1]
    max_tokens: 1
  - prompt_token_ids: [4, 0, 7, 4, 7, 0, 6, 4, 5, 1, 6, 7, 6, 7, 0, 1, 1, 2, 3, 4, 5, 6, 7, 0, 1, 2, 3, 4]
    max_tokens: 1
  - prompt_token_ids: [3, 0, 7, 4, 7, 0, 5]
    max_tokens: 1
  - prompt_token_ids: [3, 0, 7, 4, 7, 0, 6, 4, 5, 1, 6, 7, 6, 7, 0, 1]
    max_tokens: 1
sglang:
  args:
    prefill: {swa_full_tokens_ratio: 0.45}
