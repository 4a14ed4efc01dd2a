version: 2
fails:
  title: Offloading stores a half-written block of a request that ends with an error
  severity: wrong-kv
  finding: publish/stored-too-soon-at-cancel
  releases: ['0.31', '0.33']
  fixed_in: '0.34'
  needs: >-
    Offloading, and `FINISHED_ERROR` in mid-prompt. That breaks the contract, since the API server can only
    abort.
  conditions: [OffloadingConnector, 'fault:error']
  cause: >-
    A last store is clamped to the computed tokens after an abort, but not after an error. The fix clamps it
    for any unfinished prefill (0.34's `offloading/scheduler.py:1997`).
runtime: sim
subject: vllm
model: tiny-dense
groups:
- {kind: window, window: 6}
workers: {colocated: 1}
engine: {block_size: 3, blocks: 8, max_batched_tokens: 4, steps_in_flight: 1}
transfer: {lease_s: 0.5}
offload: {blocks: 16}
workload:
  requests:
  - prompt_token_ids: [1, 3, 1, 0, 5, 4, 6]
    max_tokens: 1
faults:
- {kind: error, when: prefill, request: 0, breaks_contract: true}
cost:
  prefill_ms: [3, 0, 0]
  decode_ms: [3, 0, 0]
  latency_ms: 1
