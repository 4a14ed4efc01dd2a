version: 2
fails:
  title: A Mooncake read that has timed out lands in the next request's blocks
  severity: other-request-kv
  finding: race/block-reused-under-load
  other_ids: [race/forward-beside-own-load]
  releases: ['0.36']
  needs: >-
    `MooncakePullConnector`, and a read that outlasts `MC_TRANSFER_TIMEOUT`, which is 30 s.
  conditions:
  - MooncakePullConnector
  - fault:stall|fault:pause|fault:library_delay|fault:socket_delay|fault:delay|fault:abort|fault:evict
  cause: >-
    Decode takes the failure as final (`_read_from_peer` in 0.36's `mooncake_pull_connector.py`), and gives
    those blocks to the next request.
runtime: sim
subject: vllm
model: tiny-dense
engine: {block_size: 4, blocks: 2, steps_in_flight: 1}
transfer: {lease_s: 0.5}
proxy: {like: careful}
workload:
  requests:
  - prompt_token_ids: [5]
    max_tokens: 1
  - prompt_token_ids: [5, 0, 2, 7, 1, 4, 7]
    max_tokens: 1
faults:
- {kind: abort, when: loading, request: 0, ms: 1500}
cost:
  prefill_ms: [3, 0, 0]
  decode_ms: [3, 0, 0]
  latency_ms: 1
vllm:
  kv_transfer_config:
    prefill: {kv_connector: MooncakePullConnector, kv_role: kv_producer}
    decode: {kv_connector: MooncakePullConnector, kv_role: kv_consumer}
