version: 2
fails:
  title: MoRIIO keeps the parameters of a prefill request that loads from a store
  severity: leak
  finding: leak/host-table-MoRIIOConnectorScheduler._req_kv_params
  releases: ['0.31', '0.33', '0.34', '0.35', '0.36']
  needs: MoRIIO's write mode, and a prefill request that first loads from a store. It needs no fault.
  conditions: [MoRIIOConnector, '!read_mode']
  cause: >-
    The request's blocks are allocated twice, and each time its parameters are saved
    (`moriio_connector.py:1197`). It still counts as pending from the first time, so they are never dropped
    (`:1699`).
  lines_of: '0.36'
runtime: sim
subject: vllm
model: tiny-dense
groups:
- {kind: full}
engine: {block_size: 3, blocks: 9, steps_in_flight: 1}
transfer: {lease_s: 0.5}
proxy: {like: careful}
workload:
  requests:
  - prompt_token_ids: [3, 5, 3, 6, 6, 2, 5, 2, 4, 7, 2, 2]
    max_tokens: 1
  - prompt_token_ids: [3, 5, 2]
    max_tokens: 1
  - prompt_token_ids: [0, 5, 3, 0, 1, 4, 2, 2, 1, 1, 1, 1, 4]
    max_tokens: 1
  - prompt_token_ids: [3, 5, 3, 6, 6, 2, 5, 2, 4, 7, 2, 2, 2]
    max_tokens: 1
  - prompt_token_ids: [3, 5, 3, 6, 6, 2, 5]
    max_tokens: 1
  concurrency: 1
cost:
  prefill_ms: [3, 0, 0]
  decode_ms: [3, 0, 0]
  latency_ms: 1
vllm:
  kv_transfer_config:
    prefill:
      kv_connector: MultiConnector
      kv_role: kv_both
      kv_connector_extra_config:
        connectors:
        - {kv_connector: MoRIIOConnector, kv_role: kv_producer}
        - {kv_connector: MooncakeStoreConnector, kv_role: kv_both}
    decode: {kv_connector: MoRIIOConnector, kv_role: kv_consumer}
