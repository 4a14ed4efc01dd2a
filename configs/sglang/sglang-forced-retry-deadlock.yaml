version: 2
fails:
  title: A retry that a test variable forces deadlocks optimistic prefill
  severity: failed-request
  finding: outcome/unexplained-failure-after-failed-load
  releases: ['1.0']
  needs: >-
    `optimistic_prefill_attempts`, a small pool, and `SGLANG_TEST_FORCE_OPTIMISTIC_PREFILL_RETRY_PROB`, which
    only SGLang's tests set. It needs no fault.
  conditions: [optimistic_prefill_attempts, SGLANG_TEST_FORCE_OPTIMISTIC_PREFILL_RETRY_PROB]
  cause: >-
    A request that this test variable marks stays `pending_bootstrap` in the waiting queue, though decode has
    given it pages (`resolve_waiting_queue_bootstrap`, `disaggregation/prefill.py:975`). So the request that
    holds prefill's KV sees nobody to yield to (`prefill.py:1777`). To fix it, count a marked request as
    bootstrapped there.
  message_has: timed out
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
