version: 2
fails:
  title: Optimistic prefill deadlocks until a timeout
  severity: failed-request
  finding: outcome/unexplained-failure-after-failed-load
  releases: ['1.0']
  needs: >-
    `optimistic_prefill_attempts`, and more requests at once than prefill has rows of metadata. It needs no
    fault.
  conditions: [optimistic_prefill_attempts]
  cause: >-
    A request that has used up its attempts gives back its row of transfer metadata, and returns to the
    bootstrap queue (`optimistic_release_and_requeue`, `disaggregation/prefill.py:2574`). Later requests take
    every row as they are admitted optimistically (`move_bootstrapped`, `prefill.py:818`). Decode then gives
    its pages to the first request, which cannot leave that queue. The request that holds prefill's KV would
    yield only to a bootstrapped request in the waiting queue, or if no request slot were free
    (`prefill.py:1746`). To fix it, keep one row for requests that are bootstrapped.
  message_has: timed out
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
