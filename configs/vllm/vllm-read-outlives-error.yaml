version: 2
fails:
  title: When a NIXL poll raises, the read goes on into blocks that are in use again
  severity: wrong-kv
  finding: race/forward-beside-own-load
  other_ids: [race/block-reused-under-load]
  releases: ['0.31', '0.33', '0.34', '0.35', '0.36']
  needs: NIXL pull, and a poll that raises while part of the read still runs.
  conditions: [NixlConnector, 'fault:library_error']
  cause: >-
    The worker keeps the blocks only if releasing the handle raises (`nixl/base_worker.py:2744`). NIXL 1.5's
    UCX backend releases a running handle and cancels nothing, so the read lands in blocks that are in use
    again.
  lines_of: '0.36'
runtime: sim
subject: vllm
model: tiny-dense
engine: {block_size: 4, blocks: 8, steps_in_flight: 1}
transfer: {lease_s: 0.5}
proxy: {like: careful}
workload:
  requests:
  - prompt_token_ids: [0, 1, 2, 3, 4, 5]
    max_tokens: 2
faults:
- {kind: library_error, target: poll, when: loading, request: 0}
cost:
  prefill_ms: [3, 0, 0]
  decode_ms: [3, 0, 0]
  latency_ms: 1
vllm:
  kv_transfer_config:
    prefill: {kv_connector: NixlConnector, kv_role: kv_producer}
    decode: {kv_connector: NixlConnector, kv_role: kv_consumer}
