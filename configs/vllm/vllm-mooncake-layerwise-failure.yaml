version: 2
fails:
  title: Mooncake's layerwise mode stops the engine when a write fails
  severity: crash
  finding: crash/RuntimeError-in-mooncake_connector._finish_pending_send
  releases: ['0.36']
  needs: >-
    Mooncake with `transfer_mode: layerwise`, and a write that fails or times out.
  conditions: [MooncakeConnector, transfer_mode=layerwise, fault]
  cause: >-
    Prefill cannot tell that the write has stopped, so its engine stops, on purpose
    (`mooncake_connector.py:5305`).
  lines_of: '0.36'
  documented_limit: true
  message_has: DMA drain is unconfirmed
runtime: sim
subject: vllm
model: tiny-dense
engine: {block_size: 4, blocks: 8, steps_in_flight: 1}
transfer: {lease_s: 0.5}
proxy: {like: careful, dispatch: decode_first}
workload:
  requests:
  - prompt_token_ids: [1, 2, 3]
    max_tokens: 1
faults:
- {kind: transfer_fail, when: handoff, request: 0}
cost:
  prefill_ms: [3, 0, 0]
  decode_ms: [3, 0, 0]
  latency_ms: 1
vllm:
  kv_transfer_config:
    prefill:
      kv_connector: MooncakeConnector
      kv_role: kv_producer
      kv_connector_extra_config: {transfer_mode: layerwise}
    decode:
      kv_connector: MooncakeConnector
      kv_role: kv_consumer
      kv_connector_extra_config: {transfer_mode: layerwise}
