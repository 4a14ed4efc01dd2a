# With `transfer_mode: layerwise`, one failed write stops the whole prefill engine.
# See docs/vllm-findings.md.
version: 2
fails:
  finding: crash/RuntimeError-in-mooncake_connector._finish_pending_send
  releases: ['0.36']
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
