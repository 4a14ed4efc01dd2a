version: 2
fails:
  title: With Mooncake, decode gives up a load on a broken connection while prefill still writes
  severity: wrong-kv
  finding: race/forward-beside-own-load
  other_ids: [race/block-reused-under-load]
  releases: ['0.35', '0.36']
  needs: Mooncake, and a ZeroMQ connection that breaks while prefill writes.
  conditions: [MooncakeConnector, 'fault:disconnect']
  cause: >-
    Decode takes the lost connection for the end of the transfer, fails the load and computes into those
    blocks (`mooncake_connector.py:4143`). Prefill is alive, and its write lands afterwards.
  lines_of: '0.36'
seed: 5
runtime: sim
subject: vllm
groups:
- {kind: full}
engine: {block_size: 4, blocks: 3, max_batched_tokens: 5, steps_in_flight: 1}
transfer: {lease_s: 0.5}
proxy: {like: careful, dispatch: together}
workload:
  requests:
  - prompt_token_ids: [5]
    max_tokens: 1
  - prompt_token_ids: [5, 7, 6, 4, 2]
    max_tokens: 1
  - prompt_token_ids: [5]
    max_tokens: 1
faults:
- {kind: disconnect, when: queued, request: 2}
cost:
  prefill_ms: [4.0, 0.0, 0.0]
  decode_ms: [4.0, 0.0, 0.0]
  link_gbps: 0.003
vllm:
  kv_transfer_config:
    prefill: {kv_connector: MooncakeConnector, kv_role: kv_producer}
    decode: {kv_connector: MooncakeConnector, kv_role: kv_consumer}
