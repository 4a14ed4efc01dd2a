# Decode promises prefill a host hit, and evicts it from the host before it has loaded it. See docs/sglang-findings.md.
version: 2
fails:
  finding: outcome/unexplained-failure-after-load
  releases: ['1.0']
runtime: sim
subject: sglang
model: tiny-dense
engine: {block_size: 4, blocks: 6}
offload: {blocks: 4}
workload:
  concurrency: 1
  requests:
  - prompt_token_ids: [3, 3, 1, 2, 5, 0, 6, 4, 7, 1, 1, 2, 5]
    max_tokens: 1
  - prompt_token_ids: [4, 5, 0, 5, 7, 4, 7, 6, 2, 6, 6, 1, 0, 2, 2, 7, 1]
    max_tokens: 1
  - prompt_token_ids: [0, 5, 0, 5, 7, 4, 7, 6, 2, 6, 6, 1, 0, 2, 2, 7, 1]
    max_tokens: 1
  - prompt_token_ids: [3, 3, 1, 2, 5, 0, 6, 4, 7, 1, 1, 2, 6, 0, 0, 3, 4]
    max_tokens: 1
sglang:
  args:
    decode: {disaggregation_decode_enable_radix_cache: true, hicache_write_policy: write_back}
