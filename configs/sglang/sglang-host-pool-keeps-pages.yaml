# Decode's radix cache writes through to the retraction pool, and never unlocks the pages. See docs/sglang-findings.md.
version: 2
fails:
  finding: leak/locked-slots
  releases: ['1.0']
runtime: sim
subject: sglang
model: tiny-dense
engine: {block_size: 4, blocks: 5}
workload:
  requests:
  - prompt_token_ids: [1, 5, 0, 3, 2, 4, 5, 3, 4, 7, 1, 4, 1]
    max_tokens: 4
  - prompt_token_ids: [4, 5, 0, 5, 7, 4, 7, 6, 2, 6, 6, 1, 0]
    max_tokens: 1
sglang:
  args:
    decode: {disaggregation_decode_enable_radix_cache: true, disaggregation_decode_retraction_backup: host_pool}
