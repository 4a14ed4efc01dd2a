# With pages of 1, decode caches one window slot more than prefill sent. See docs/sglang-findings.md.
version: 2
fails:
  finding: content/slot-not-filled
  releases: ['1.0']
runtime: sim
subject: sglang
model: tiny-dense
groups:
- {kind: full}
- {kind: window, window: 4}
engine: {block_size: 1, blocks: 24}
workload:
  concurrency: 1
  requests:
  - prompt_token_ids: [1, 2, 4, 5, 3, 3, 0, 7]
    max_tokens: 1
  - prompt_token_ids: [1, 2, 4, 5, 3, 6]
    max_tokens: 2
sglang:
  args:
    decode: {disaggregation_decode_enable_radix_cache: true}
