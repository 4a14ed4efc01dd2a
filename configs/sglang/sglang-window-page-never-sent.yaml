version: 2
fails:
  title: With its experimental radix cache, decode caches a window page that prefill never sent
  severity: wrong-kv
  finding: content/slot-not-filled
  releases: ['1.0']
  needs: >-
    A model with full and sliding-window layers, and decode's radix cache. That cache is off by default, and
    SGLang calls its flag, `--disaggregation-decode-enable-radix-cache`, experimental. It needs no fault.
  conditions:
  - disaggregation_decode_enable_radix_cache
  - window
  - '!block_size=1'
  - '!disaggregation_decode_retraction_backup=host_pool'
  cause: >-
    With its radix cache on, decode keeps one more slot of the window than the next token needs
    (`window_tail_len`, `mem_cache/kv/storage.py:58`), and allocates it (`disaggregation/decode.py:3349`,
    `3372`). Prefill sends only what the next token needs (`resume_units`, `static_kv_storage.py:202`). If the
    extra slot lies in another page, as it always does with pages of 1, that page holds its last tenant's KV,
    and goes into the cache. A later request whose hit ends early enough attends to it. The fix is, in
    `_commit_transfer_to_req` (`decode.py:3569`), to free the window slots before the first that was sent.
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
