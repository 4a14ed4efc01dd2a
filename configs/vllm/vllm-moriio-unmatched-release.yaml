version: 2
fails:
  title: When the decode leg is sent twice, MoRIIO keeps the second release for ever
  severity: leak
  finding: leak/host-table-MoRIIOConnectorWorker._pending_unmapped_acks
  releases: ['0.31', '0.33', '0.34', '0.35']
  fixed_in: '0.36'
  needs: >-
    MoRIIO's read mode, and a decode leg that is sent again. A service mesh does so behind any proxy. MoRIIO's
    example proxy and llm-d do not retry themselves.
  conditions: [MoRIIOConnector, read_mode]
  cause: >-
    A release that matches no transfer is tried again in every step, for ever (`moriio_connector.py:3245`).
    0.36 drops it after a while.
  lines_of: '0.35'
runtime: sim
subject: vllm
model: tiny-dense
groups:
- {kind: full}
workers: {prefill: 1, decode: 1}
engine: {block_size: 4, blocks: 24, max_batched_tokens: 32}
transfer: {lease_s: 0.5}
vllm:
  kv_transfer_config:
    prefill:
      kv_connector: MoRIIOConnector
      kv_role: kv_producer
      kv_connector_extra_config: {read_mode: true}
    decode:
      kv_connector: MoRIIOConnector
      kv_role: kv_consumer
      kv_connector_extra_config: {read_mode: true}
proxy: {like: careful}
workload:
  requests:
  - prompt_token_ids: [0, 1, 4, 3, 3, 5, 3, 2, 3, 0]
    max_tokens: 2
    at_ms: 0
  - prompt_token_ids: [2, 4, 1, 1, 2]
    max_tokens: 2
    at_ms: 2500
faults:
- {kind: retry, when: loaded, request: 0}
cost:
  prefill_ms: [3, 0, 0]
  decode_ms: [3, 0, 0]
  latency_ms: 1
