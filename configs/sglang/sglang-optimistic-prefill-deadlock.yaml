# Optimistic requests take all of prefill's metadata rows, and the one that decode waits for gets none.
# See docs/sglang-findings.md.
version: 2
fails:
  finding: outcome/unexplained-failure-after-failed-load
  releases: ['1.0']
runtime: sim
subject: sglang
model: tiny-dense
engine: {block_size: 4, blocks: 8, max_seqs: 2, steps_in_flight: 1}
transfer: {mode: push, lease_s: 0.5}
workload:
  requests:
  - prompt_token_ids: [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0]
    max_tokens: 4
  - prompt_token_ids: [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0]
    max_tokens: 1
  - prompt_token_ids: [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0]
    max_tokens: 1
  - prompt_token_ids: [3, 3, 3, 3, 3, 3, 3, 3, 3, 3, 3, 3, 3]
    max_tokens: 1
  - prompt_token_ids: [4]
    max_tokens: 1
  - prompt_token_ids: [5]
    max_tokens: 1
cost:
  prefill_ms: [3.0, 0.0, 0.0]
  decode_ms: [100.0, 0.0, 0.0]
sglang:
  args:
    prefill: {optimistic_prefill_attempts: 1}
