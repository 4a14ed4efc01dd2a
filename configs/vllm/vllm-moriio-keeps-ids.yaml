version: 2
fails:
  title: MoRIIO keeps the id of every prefill request that is aborted or stops
  severity: leak
  finding: leak/host-table-MoRIIOConnectorScheduler.request_id_to_transfer_id
  releases: ['0.33', '0.34', '0.35', '0.36']
  needs: MoRIIO, and a prefill request that is aborted or ends on a stop token. It needs no fault.
  conditions: [MoRIIOConnector]
  cause: >-
    Prefill forgets a transfer id only when it frees blocks that it had kept (`moriio_connector.py:2071`).
    Such a request keeps none, so host memory grows with each.
  lines_of: '0.36'
runtime: sim
subject: vllm
model: tiny-dense
groups:
- {kind: full}
engine: {block_size: 4, blocks: 3, steps_in_flight: 1}
transfer: {lease_s: 0.5}
proxy: {like: careful}
workload:
  requests:
  - prompt_token_ids: [7, 7, 6, 3, 4, 6, 6, 1, 4, 7]
    max_tokens: 1
    stop_token_ids: [2]
  - prompt_token_ids: [7]
    max_tokens: 1
  concurrency: 1
cost:
  prefill_ms: [3, 0, 0]
  decode_ms: [3, 0, 0]
  latency_ms: 1
vllm:
  kv_transfer_config:
    prefill: {kv_connector: MoRIIOConnector, kv_role: kv_producer}
    decode: {kv_connector: MoRIIOConnector, kv_role: kv_consumer}
