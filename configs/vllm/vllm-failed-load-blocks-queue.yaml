version: 2
fails:
  title: After a failed load, a request that must recompute blocks decode's queue for ever
  severity: hang
  finding: progress/stuck-after-failed-load-and-after-load
  releases: ['0.31', '0.33', '0.34', '0.35', '0.36']
  needs: A failed load, `recompute`, two groups and a full pool.
  conditions:
  - NixlConnector|NixlPushConnector|MooncakeConnector|MooncakePullConnector|MoRIIOConnector
  - fault:transfer_fail|fault:library_error|fault:library_refusal|fault:kill|fault:disconnect
  - on_failure=recompute
  - window|private-window|ring|mamba
  cause: >-
    The request frees its blocks, and stays at the head of `kv_holding_waiting`. If recomputing needs more
    than is free, the loop stops there (`scheduler.py:1547`), and the loaded requests behind it never run to
    free theirs.
  lines_of: '0.35'
runtime: sim
subject: vllm
model: tiny-dense
groups:
- {kind: full}
- {kind: window, window: 2}
engine: {block_size: 4, blocks: 9, max_batched_tokens: 5}
transfer: {lease_s: 0.5}
proxy: {like: careful}
workload:
  requests:
  - prompt_token_ids: [7, 1, 1, 7, 4, 1, 4, 4, 1, 1, 5, 4, 3]
    max_tokens: 1
  - prompt_token_ids: [7]
    max_tokens: 1
faults:
- {kind: transfer_fail, when: loading, request: 0}
cost:
  prefill_ms: [3, 0, 0]
  decode_ms: [3, 0, 0]
  latency_ms: 1
