version: 2
fails:
  title: With pages of 1, decode admits a request on window slots that its cache does not have
  severity: failed-request
  finding: outcome/unexplained-failure-after-failed-load
  releases: ['1.0']
  needs: >-
    A model with full and sliding-window layers, pages of 1, and decode's radix cache. That cache is off by
    default, and SGLang calls its flag, `--disaggregation-decode-enable-radix-cache`, experimental.
  conditions: [disaggregation_decode_enable_radix_cache, window, block_size=1]
  cause: >-
    Decode's budget adds the cache's evictable full-attention tokens to the room in the tighter pool
    (`_allocatable_token_budgets`, `decode.py:2986`). Many of those tokens have no window slot any more.
    Evicting them frees too little, and the request ends with "SWA eviction insufficient" where it could have
    waited. To fix it, cap the budget by the free and evictable window slots.
  message_has: SWA eviction insufficient
runtime: sim
subject: sglang
model: tiny-dense
groups: [{kind: full}, {kind: window, window: 2}]
engine: {block_size: 1, blocks: 12, steps_in_flight: 1}
transfer: {lease_s: 0.5}
workload:
  requests:
  - {prompt_token_ids: [5, 6, 6, 0, 5], max_tokens: 1}
  - {prompt_token_ids: [2, 1, 1], max_tokens: 1}
  - {prompt_token_ids: [3, 7, 5, 6, 4], max_tokens: 2}
  passes: 2
faults:
- {kind: transfer_fail, when: prefill, request: 0}
cost: {prefill_ms: [3, 0, 0], decode_ms: [3, 0, 0], latency_ms: 1}
sglang:
  args:
    all: {disaggregation_transfer_backend: nixl}
    decode: {disaggregation_decode_enable_radix_cache: true}
