# A pull of no blocks fails its whole batch, while another request's write goes on. See docs/vllm-findings.md.
version: 2
fails:
  finding: race/forward-beside-own-load
  releases: ['0.36']
runtime: sim
subject: vllm
model: tiny-moe
groups:
- {kind: full}
engine: {block_size: 2, blocks: 7, steps_in_flight: 1}
transfer: {lease_s: 0.5}
proxy: {like: careful, cancels: false}
capture_experts: true
workload:
  requests:
  - prompt_token_ids: [4, 0, 0, 2, 4]
    max_tokens: 1
  - prompt_token_ids: [2, 0, 1, 6, 7, 2, 1, 7, 3]
    max_tokens: 3
  - prompt_token_ids: [3, 4]
    max_tokens: 1
    wants_experts: false
cost:
  prefill_ms: [4, 0, 0]
  decode_ms: [20, 0, 0]
  link_gbps: 0.009
  latency_ms: 5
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
