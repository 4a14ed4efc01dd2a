version: 2
fails:
  title: >-
    With its experimental radix cache and pages of 1, decode caches a window slot that prefill never sent
  severity: wrong-kv
  finding: content/slot-not-filled
  releases: ['1.0']
  needs: >-
    A model with full and sliding-window layers, pages of 1, and decode's radix cache. That cache is off by
    default, and SGLang calls its flag, `--disaggregation-decode-enable-radix-cache`, experimental. It needs
    no fault.
  conditions: [disaggregation_decode_enable_radix_cache, window, block_size=1]
  cause: >-
    It has the cause of `sglang-window-page-never-sent`. With pages of 1, the extra slot is always in a page
    of its own, so every hand-off of a prompt longer than the window has it.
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
