version: 2
fails:
  title: With NIXL push, decode keeps a note of each request that loads nothing
  severity: leak
  finding: leak/host-table-NixlPushConnectorWorker._recving_metadata
  releases: ['0.35', '0.36']
  needs: >-
    NIXL push, and a request that asks for its routed experts, so that decode loads nothing. It needs no
    fault.
  conditions: [NixlPushConnector, experts]
  cause: >-
    The worker notes the load (`nixl/push_worker.py:220`), and drops the note only when a write ends. None
    comes, so host memory grows with each such request.
  lines_of: '0.36'
seed: 31
runtime: sim
subject: vllm
model: tiny-moe
groups:
- {kind: window, window: 16}
engine: {block_size: 4, blocks: 1, steps_in_flight: 1}
transfer: {lease_s: 0.5}
proxy: {like: careful}
capture_experts: true
workload:
  requests:
  - prompt_token_ids: [5]
    max_tokens: 1
    wants_experts: false
  - prompt_token_ids: [5]
    max_tokens: 1
  - prompt_token_ids: [7]
    max_tokens: 1
    at_ms: 62254.0
cost:
  prefill_ms: [3, 0, 0]
  decode_ms: [3, 0, 0]
  latency_ms: 1
vllm:
  kv_transfer_config:
    prefill: {kv_connector: NixlPushConnector, kv_role: kv_producer}
    decode: {kv_connector: NixlPushConnector, kv_role: kv_consumer}
