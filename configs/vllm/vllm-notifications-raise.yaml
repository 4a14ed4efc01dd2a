version: 2
fails:
  title: An error from NIXL's `get_new_notifs` kills the engine
  severity: crash
  finding: crash/NixlError-in-pull_worker._get_new_notifs
  releases: ['0.31', '0.33', '0.34', '0.35', '0.36']
  needs: NIXL pull, and a `get_new_notifs` that raises.
  conditions: [NixlConnector, 'fault:library_error']
  cause: >-
    The calls that post, poll and notify are guarded, and this one is not (`nixl/pull_worker.py:625`), so the
    engine dies.
  lines_of: '0.36'
runtime: sim
subject: vllm
model: tiny-dense
engine: {block_size: 4, blocks: 8, steps_in_flight: 1}
transfer: {lease_s: 0.5}
proxy: {like: careful}
workload:
  requests:
  - prompt_token_ids: [0]
    max_tokens: 1
faults:
- {kind: library_error, target: receive, request: 0}
cost:
  prefill_ms: [3, 0, 0]
  decode_ms: [3, 0, 0]
  latency_ms: 1
vllm:
  kv_transfer_config:
    prefill: {kv_connector: NixlConnector, kv_role: kv_producer}
    decode: {kv_connector: NixlConnector, kv_role: kv_consumer}
