version: 2
fails:
  title: On decode, a hit in the host tier is evicted before it is loaded, and its request fails
  severity: failed-request
  finding: outcome/unexplained-failure-after-load
  releases: ['1.0']
  needs: >-
    A host tier on decode with `hicache_write_policy: write_back`, and decode's radix cache. That cache is off
    by default, and SGLang calls its flag, `--disaggregation-decode-enable-radix-cache`, experimental. It
    needs no fault.
  conditions: [disaggregation_decode_enable_radix_cache, host-tier, hicache_write_policy=write_back]
  cause: >-
    Decode locks only the part of a hit that is on the device (`_match_prefix_and_lock`, `decode.py:1256`),
    but tells prefill to skip the part on the host too. With `write_back`, making room for this request or the
    next writes other pages to the host, which can push the hit out. The restore then finds nothing
    (`decode_hicache_mixin.py:275`). To fix it, hold a host lock on the hit from the match until its load is
    queued or the request leaves.
  message_has: HiCache local restore failed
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
