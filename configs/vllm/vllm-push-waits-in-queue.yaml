# Heartbeats name the proxy's id, which prefill does not know. A request that queues for a lease time hangs.
# See docs/vllm-findings.md.
version: 2
fails:
  finding: progress/stuck-in-queue
  releases: ['0.31', '0.33', '0.34', '0.35', '0.36']
runtime: sim
subject: vllm
model: tiny-dense
engine: {block_size: 4, blocks: 12, steps_in_flight: 1, max_seqs: 1}
transfer: {lease_s: 0.5}
proxy: {like: careful, ids: own}
workload:
  requests:
  - prompt_token_ids: [2, 4, 3, 1, 2]
    max_tokens: 20
  - prompt_token_ids: [5, 1, 6, 0, 7, 3]
    max_tokens: 1
    at_ms: 100
cost:
  prefill_ms: [3, 0, 0]
  decode_ms: [50, 0, 0]
  latency_ms: 1
vllm:
  kv_transfer_config:
    prefill: {kv_connector: NixlPushConnector, kv_role: kv_producer}
    decode: {kv_connector: NixlPushConnector, kv_role: kv_consumer}
