version: 2
fails:
  title: After a failed load, a request's own reservation keeps its load from Offloading from starting
  severity: hang
  finding: progress/stuck-after-failed-load
  releases: ['0.31', '0.33', '0.34', '0.35']
  fixed_in: '0.36'
  needs: A hand-off that fails, `recompute`, and an offload tier.
  conditions:
  - NixlConnector|NixlPushConnector|MooncakeConnector|MooncakePullConnector|MoRIIOConnector
  - OffloadingConnector
  - fault:transfer_fail|fault:library_error|fault:library_refusal|fault:kill|fault:disconnect
  - on_failure=recompute
  cause: >-
    The request whose load failed keeps its reservation (`scheduler.py:3868`), which then counts against its
    own next load (`:1514`).
  lines_of: '0.35'
runtime: sim
subject: vllm
model: tiny-dense
groups:
- {kind: full}
- {kind: window, window: 9}
engine: {block_size: 3, blocks: 10, steps_in_flight: 1}
transfer: {lease_s: 0.5}
offload: {blocks: 64}
proxy: {like: careful}
workload:
  requests:
  - prompt_token_ids: [3, 1, 7, 6]
    max_tokens: 8
  - prompt_token_ids: [3, 1, 7, 6, 3, 3, 5, 3, 4, 7, 2, 5, 2]
    max_tokens: 1
faults:
- {kind: transfer_fail, when: loading, request: 1}
cost:
  prefill_ms: [3, 0, 0]
  decode_ms: [3, 0, 0]
  latency_ms: 1
