# A request that SGLang's test variable marks for a retry never counts as bootstrapped, so no KV is yielded.
# See docs/sglang-findings.md.
version: 2
fails:
  finding: outcome/unexplained-failure-after-failed-load
  releases: ['1.0']
runtime: sim
subject: sglang
model: tiny-dense
engine: {block_size: 1, blocks: 11, steps_in_flight: 1}
transfer: {lease_s: 0.5}
workload:
  requests:
  - prompt_token_ids: [0]
    max_tokens: 1
  - prompt_token_ids: [2, 1, 7, 3, 3]
    max_tokens: 1
  - prompt_token_ids: [0, 0, 6, 0, 7, 0, 7, 5, 4, 5]
    max_tokens: 2
cost:
  prefill_ms: [3, 0, 0]
  decode_ms: [3, 0, 0]
  latency_ms: 1
sglang:
  args:
    prefill: {optimistic_prefill_attempts: 3, schedule_policy: dfs-weight}
  env:
    prefill: {SGLANG_TEST_FORCE_OPTIMISTIC_PREFILL_RETRY_PROB: 1.0}
