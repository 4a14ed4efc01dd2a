# A refused request's release waits for the first handshake. By then the decode engine is idle, and sends none.
# See docs/vllm-findings.md.
version: 2
fails:
  finding: leak/unexplained-expiry-of-cancelled-request
  releases: ['0.31', '0.33', '0.34', '0.35', '0.36']
runtime: sim
subject: vllm
model: tiny-dense
engine: {block_size: 4, blocks: 8}
transfer: {lease_s: 0.5}
proxy: {like: careful}
workload:
  requests:
  - prompt_token_ids: [4, 2, 0, 5, 1, 1]
    max_tokens: 1
faults:
- {kind: reject, when: handoff, request: 0}
cost:
  prefill_ms: [3, 0, 0]
  decode_ms: [3, 0, 0]
  latency_ms: 1
vllm:
  kv_transfer_config:
    prefill: {kv_connector: NixlConnector, kv_role: kv_producer}
    decode: {kv_connector: NixlConnector, kv_role: kv_consumer}
