version: 2
fails:
  title: With pages of 1, decode refuses a prompt that is longer than a few windows
  severity: failed-request
  finding: outcome/unexplained-failure-after-failed-load
  releases: ['1.0']
  needs: >-
    A model with full and sliding-window layers, pages of 1, `max_running_requests`, and a long prompt. It
    needs no fault.
  conditions: [window, block_size=1]
  cause: >-
    Given `max_running_requests`, decode sizes its window pool for one window a request
    (`compute_swa_request_cap`, `model_executor/pool_configurator.py:1342`). But with pages of 1 it allocates
    the whole prompt there (`decode.py:3348`), and so lowers its limit on a prompt to that pool's size
    (`decode.py:637`). The refusal is deliberate and clear; the sizing is what is wrong. The fix is, with
    pages of 1, to size decode's window pool by its ratio.
  message_has: exceeds the maximum number of tokens
runtime: sim
subject: sglang
model: tiny-dense
groups:
- {kind: full}
- {kind: window, window: 2}
engine: {block_size: 1, blocks: 64, max_seqs: 1}
workload:
  requests:
  - prompt_token_ids: [1, 2, 3, 4, 5, 6, 7, 0, 1, 2]
    max_tokens: 1
sglang:
  env:
    decode: {SGLANG_SWA_EVICTION_INTERVAL: 1}
