version: 2
fails:
  title: With its experimental radix cache, decode caches a window page that a retraction did not restore
  severity: wrong-kv
  finding: content/slot-not-filled
  releases: ['1.0']
  needs: >-
    A model with full and sliding-window layers, a retraction with the `host_pool` backup, and decode's radix
    cache. That cache is off by default, and SGLang calls its flag,
    `--disaggregation-decode-enable-radix-cache`, experimental. It needs no fault.
  conditions:
  - disaggregation_decode_enable_radix_cache
  - window
  - disaggregation_decode_retraction_backup=host_pool
  cause: >-
    The request resumes with one more slot of the window than it needs (`move_resumed`, `decode.py:1460`), but
    its backup holds only the window (`_retraction_device_transfers`,
    `mem_cache/unified_radix_cache.py:2387`). The fix is, in `move_resumed`, to free the window slots before
    the first that is restored.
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
