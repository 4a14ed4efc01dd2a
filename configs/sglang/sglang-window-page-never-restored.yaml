# A retracted request resumes with a window page that its backup left out, and caches it. See docs/sglang-findings.md.
version: 2
fails:
  finding: content/slot-not-filled
  releases: ['1.0']
runtime: sim
subject: sglang
model: tiny-dense
groups:
- {kind: full}
- {kind: window, window: 3}
engine: {block_size: 4, blocks: 16}
workload:
  requests:
  - prompt_token_ids: [7]
    max_tokens: 12
  - prompt_token_ids: [1, 2, 4, 5, 3]
    max_tokens: 12
  - prompt_token_ids: [1, 2, 4, 5, 3, 0, 3, 2, 5]
    max_tokens: 2
    at_ms: 1000
sglang:
  args:
    decode: {disaggregation_decode_enable_radix_cache: true, disaggregation_decode_retraction_backup: host_pool}
  env:
    decode: {SGLANG_TEST_RETRACT: true, SGLANG_TEST_RETRACT_INTERVAL: 9}
