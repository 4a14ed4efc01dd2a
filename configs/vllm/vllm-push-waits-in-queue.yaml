version: 2
fails:
  title: With NIXL push, a request that queues on decode for a lease time waits for ever
  severity: hang
  finding: progress/stuck-in-queue
  releases: ['0.31', '0.33', '0.34', '0.35', '0.36']
  needs: >-
    NIXL push behind its example proxy, and a request that queues on decode for a lease time. It needs no
    fault.
  conditions: [NixlPushConnector, ids=own]
  cause: >-
    Heartbeats name the proxy's id, and prefill renews only leases under its own (`nixl/base_worker.py:2675`).
    The lease runs out, and decode waits for ever.
  lines_of: '0.36'
  threads: ['https://github.com/vllm-project/vllm/pull/53244']
runtime: sim
subject: vllm
model: tiny-dense
engine: {block_size: 4, blocks: 12, steps_in_flight: 1, max_seqs: 1}
transfer: {lease_s: 0.5}
proxy: {like: careful, ids: own}
workload:
  requests:
  - prompt_token_ids: [2, 4, 3, 1, 2]
    max_tokens: 20
  - prompt_token_ids: [5, 1, 6, 0, 7, 3]
    max_tokens: 1
    at_ms: 100
cost:
  prefill_ms: [3, 0, 0]
  decode_ms: [50, 0, 0]
  latency_ms: 1
vllm:
  kv_transfer_config:
    prefill: {kv_connector: NixlPushConnector, kv_role: kv_producer}
    decode: {kv_connector: NixlPushConnector, kv_role: kv_consumer}
