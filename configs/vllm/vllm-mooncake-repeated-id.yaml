version: 2
fails:
  title: With Mooncake, prefill never frees the blocks of a leg that is sent again under one id
  severity: leak
  finding: leak/requests
  releases: ['0.31', '0.33', '0.34', '0.35', '0.36']
  needs: >-
    Mooncake, and a proxy that sends both legs again under the same `transfer_id`. None of the proxies that
    kvrig models does so.
  conditions: [MooncakeConnector, retry=both_same_id, 'fault:retry|fault:kill']
  cause: >-
    Prefill keeps only the last request of each `transfer_id` (`record_send_reqs` in `mooncake_connector.py`),
    so the first attempt's blocks are never freed.
runtime: sim
subject: vllm
model: tiny-dense
engine: {block_size: 4, blocks: 8, steps_in_flight: 1}
transfer: {lease_s: 0.5}
proxy: {like: careful, retry: both_same_id}
workload:
  requests:
  - prompt_token_ids: [1, 2, 3]
    max_tokens: 1
faults:
- {kind: kill, when: handoff, request: 0}
cost:
  prefill_ms: [3, 0, 0]
  decode_ms: [3, 0, 0]
  latency_ms: 1
vllm:
  kv_transfer_config:
    prefill: {kv_connector: MooncakeConnector, kv_role: kv_producer}
    decode: {kv_connector: MooncakeConnector, kv_role: kv_consumer}
