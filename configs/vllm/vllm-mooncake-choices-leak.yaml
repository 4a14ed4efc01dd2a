version: 2
fails:
  title: With Mooncake and `n` above 1, prefill never frees some blocks
  severity: leak
  finding: leak/requests
  releases: ['0.31', '0.33', '0.34', '0.35', '0.36']
  needs: Mooncake, and `n` above 1. It needs no fault.
  conditions: [MooncakeConnector, choices]
  cause: >-
    The choices share one `transfer_id`, under which prefill keeps only the last (`record_send_reqs` in
    `mooncake_connector.py`). The others' blocks are never freed.
runtime: sim
subject: vllm
model: tiny-dense
engine: {block_size: 4, blocks: 8, steps_in_flight: 1}
transfer: {lease_s: 0.5}
proxy: {like: careful}
workload:
  requests:
  - prompt_token_ids: [1, 2, 3]
    max_tokens: 1
    n: 2
cost:
  prefill_ms: [3, 0, 0]
  decode_ms: [3, 0, 0]
  latency_ms: 1
vllm:
  kv_transfer_config:
    prefill: {kv_connector: MooncakeConnector, kv_role: kv_producer}
    decode: {kv_connector: MooncakeConnector, kv_role: kv_consumer}
