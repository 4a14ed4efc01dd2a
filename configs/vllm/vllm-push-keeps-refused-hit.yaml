# Decode keeps the metadata of a push that routed experts made it decline. See docs/vllm-findings.md.
version: 2
fails:
  finding: leak/host-table-NixlPushConnectorWorker._recving_metadata
  releases: ['0.35', '0.36']
seed: 31
runtime: sim
subject: vllm
model: tiny-moe
groups:
- {kind: window, window: 16}
engine: {block_size: 4, blocks: 1, steps_in_flight: 1}
transfer: {lease_s: 0.5}
proxy: {like: careful}
capture_experts: true
workload:
  requests:
  - prompt_token_ids: [5]
    max_tokens: 1
    wants_experts: false
  - prompt_token_ids: [5]
    max_tokens: 1
  - prompt_token_ids: [7]
    max_tokens: 1
    at_ms: 62254.0
cost:
  prefill_ms: [3, 0, 0]
  decode_ms: [3, 0, 0]
  latency_ms: 1
vllm:
  kv_transfer_config:
    prefill: {kv_connector: NixlPushConnector, kv_role: kv_producer}
    decode: {kv_connector: NixlPushConnector, kv_role: kv_consumer}
