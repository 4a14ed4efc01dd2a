version: 2
fails:
  title: An idle prefill worker waits for window slots that the request's own hit has locked
  severity: failed-request
  finding: outcome/unexplained-failure-after-failed-load
  releases: ['1.0']
  needs: >-
    A model with full and sliding-window layers, and a window pool on prefill that holds little more than a
    window and a chunk. It needs no fault.
  conditions: [window, swa_full_tokens_ratio, host-tier]
  cause: >-
    Admission locks the hit, and then asks whether a chunk fits (`add_one_req`,
    `managers/scheduler_components/prefill_admission.py:1265`). In the repro it does not, since the window of
    the hit's host part is charged too. SGLang shrinks the chunk only if that could never fit, which it judges
    by the whole pool, locked hit included (`swa_never_fits`, `mem_cache/prefill_budget.py:505`). So the
    request blocks the queue until it times out. To fix it, leave the hit's slots out of the pool's size
    there, and compute the hit again if no chunk fits.
  message_has: in KVPoll.WaitingForInput
runtime: sim
subject: sglang
model: tiny-dense
groups:
- {kind: full}
- {kind: window, window: 5}
engine: {block_size: 3, blocks: 14, max_batched_tokens: 6}
offload: {blocks: 64}
workload:
  concurrency: 1
  requests:
  - prompt_token_ids: [3, 0, 7, 4, 7, 0, 6, 4, 5, 1, 6, 7, 6, 7, 0, 1]
    max_tokens: 1
  - prompt_token_ids: [4, 0, 7, 4, 7, 0, 6, 4, 5, 1, 6, 7, 6, 7, 0, 1, 1, 2, 3, 4, 5, 6, 7, 0, 1, 2, 3, 4]
    max_tokens: 1
  - prompt_token_ids: [3, 0, 7, 4, 7, 0, 5]
    max_tokens: 1
  - prompt_token_ids: [3, 0, 7, 4, 7, 0, 6, 4, 5, 1, 6, 7, 6, 7, 0, 1]
    max_tokens: 1
sglang:
  args:
    prefill: {swa_full_tokens_ratio: 0.45}
