version: 2
fails:
  title: On decode, a hit of under 10 tokens in the host tier fails its request
  severity: failed-request
  finding: outcome/unexplained-failure-after-load
  releases: ['1.0']
  needs: >-
    A host tier on decode, and decode's radix cache. That cache is off by default, and SGLang calls its flag,
    `--disaggregation-decode-enable-radix-cache`, experimental. It needs no fault.
  conditions: [disaggregation_decode_enable_radix_cache, host-tier]
  cause: >-
    Decode tells prefill to skip the tokens that its host tier has. The cache then declines to load so few
    (`mem_cache/unified_radix_cache.py:801`, `3018`), which counts as a failed restore
    (`decode_hicache_mixin.py:218`). To fix it, use no threshold on a decode worker.
  message_has: HiCache local restore failed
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
