version: 2
fails:
  title: Decode never admits a request that is longer than its window pool
  severity: failed-request
  finding: outcome/unexplained-failure-after-failed-load
  releases: ['1.0']
  needs: >-
    A model with full and sliding-window layers, and a request that is longer than decode's window pool. It
    needs no fault.
  conditions: [window]
  cause: >-
    Decode admits a request only if its window pool has room for the whole output, though the window frees
    slots as it moves (`decode.py:1950`, and `1937` with pages of 1). The check for a request that can never
    fit leaves the output out (`_check_if_req_exceed_kv_capacity`, `decode.py:1323`). So the request blocks
    the queue for 300 s. In the repro SGLang itself sizes that pool, to 8 slots. To fix it, ask for no more
    than the whole window pool.
  message_has: in KVPoll.Bootstrapping
runtime: sim
subject: sglang
model: tiny-dense
groups:
- {kind: full}
- {kind: window, window: 2}
engine: {block_size: 1, blocks: 144, max_seqs: 1}
workload:
  requests:
  - prompt_token_ids: [1, 2, 3, 4]
    max_tokens: 10
sglang:
  env:
    decode: {SGLANG_SWA_EVICTION_INTERVAL: 1, SGLANG_OPT_RELEASE_PREFILL_SWA: true}
