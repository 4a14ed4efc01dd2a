# Decode caches a window page that it allocated and prefill never sent. See docs/sglang-findings.md.
version: 2
fails:
  finding: content/slot-not-filled
  releases: ['1.0']
runtime: sim
subject: sglang
model: tiny-dense
groups:
- {kind: full}
- {kind: window, window: 8}
engine: {block_size: 4, blocks: 16}
workload:
  concurrency: 1
  requests:
  - prompt_token_ids: [1, 2, 4, 5, 3, 3, 0, 7, 6, 1, 2]
    max_tokens: 2
  - prompt_token_ids: [1, 2, 4, 5, 3, 3, 0, 7, 5]
    max_tokens: 2
sglang:
  args:
    decode: {disaggregation_decode_enable_radix_cache: true}
