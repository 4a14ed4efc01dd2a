version: 2
fails:
  title: A connector that reports a load twice kills the engine
  severity: crash
  finding: crash/AssertionError-in-scheduler._update_from_kv_xfer_finished
  releases: ['0.31', '0.33', '0.34', '0.35', '0.36']
  needs: A connector that breaks vLLM's contract by reporting a load twice. None of vLLM's own does.
  conditions: ['fault:duplicate']
  cause: >-
    The second report trips an assertion (`scheduler.py:3911`, `3918`), or frees blocks under a lease and
    trips one at its release (`3923`).
  lines_of: '0.35'
runtime: sim
subject: vllm
model: tiny-dense
groups:
- {kind: full}
engine: {block_size: 4, blocks: 6, steps_in_flight: 1}
transfer: {lease_s: 0.5}
proxy: {like: careful}
workload:
  requests:
  - prompt_token_ids: [1]
    max_tokens: 3
faults:
- {kind: duplicate, when: decode, request: 0, target: completion, breaks_contract: true}
cost:
  prefill_ms: [3, 0, 0]
  decode_ms: [3, 0, 0]
  latency_ms: 1
