# Decode promises prefill a host hit that is too short for it to load back. See docs/sglang-findings.md.
version: 2
fails:
  finding: outcome/unexplained-failure-after-load
  releases: ['1.0']
runtime: sim
subject: sglang
model: tiny-dense
engine: {block_size: 4, blocks: 5}
offload: {blocks: 16}
workload:
  concurrency: 1
  requests:
  - prompt_token_ids: [3, 3, 1, 2, 5]
    max_tokens: 2
  - prompt_token_ids: [4, 5, 0, 5, 7, 4, 7, 6, 2, 6, 6, 1, 0, 2, 2, 7, 1]
    max_tokens: 4
  - prompt_token_ids: [0, 5, 0, 5, 7, 4, 7, 6, 2, 6, 6, 1, 0, 2, 2, 7, 1]
    max_tokens: 4
  - prompt_token_ids: [3, 3, 1, 2, 6]
    max_tokens: 2
sglang:
  args:
    decode: {disaggregation_decode_enable_radix_cache: true}
