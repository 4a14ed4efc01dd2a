# Decode counts cached tokens that have no window slot as room, admits a request, and then fails it.
version: 2
fails:
  finding: outcome/unexplained-failure-after-failed-load
  releases: ['1.0']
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
