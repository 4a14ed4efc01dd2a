# With two decode ranks, prefill keeps a registration of every request. See docs/vllm-findings.md.
version: 2
fails:
  finding: leak/host-table-NixlPushConnectorWorker._pending_d_registrations
  releases: ['0.31', '0.33', '0.34', '0.35', '0.36']
runtime: sim
subject: vllm
model: tiny-dense
groups:
- {kind: full}
ranks: {decode: 2}
engine: {block_size: 4, blocks: 8}
transfer: {lease_s: 0.5}
vllm:
  kv_transfer_config:
    prefill: {kv_connector: NixlPushConnector, kv_role: kv_producer}
    decode: {kv_connector: NixlPushConnector, kv_role: kv_consumer}
proxy: {like: careful}
workload:
  requests:
  - prompt_token_ids: [1, 2, 3, 4, 5]
    max_tokens: 1
  - prompt_token_ids: [2, 3]
    max_tokens: 1
    at_ms: 2500
cost:
  prefill_ms: [3, 0, 0]
  decode_ms: [3, 0, 0]
  latency_ms: 1
