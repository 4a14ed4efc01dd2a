# Both choices get one lease, which the first read releases. The second then reads another request's KV.
# See docs/vllm-findings.md.
version: 2
fails:
  finding: content/handoff-of-another-choice
  releases: ['0.31', '0.33', '0.34', '0.35', '0.36']
runtime: sim
subject: vllm
model: tiny-dense
engine: {block_size: 4, blocks: 8, steps_in_flight: 1}
transfer: {lease_s: 0.5}
proxy: {like: careful}
workload:
  requests:
  - prompt_token_ids: [2, 7, 1, 5, 6, 4, 6, 5, 1, 1, 3, 3, 6, 2, 1, 7, 4, 5]
    max_tokens: 1
    n: 2
  - prompt_token_ids: [3, 3, 1, 5, 2, 3, 2, 2, 4]
    max_tokens: 1
cost:
  prefill_ms: [4, 0, 0]
  decode_ms: [20, 0, 0]
  link_gbps: 0.002
vllm:
  kv_transfer_config:
    prefill: {kv_connector: NixlConnector, kv_role: kv_producer}
    decode: {kv_connector: NixlConnector, kv_role: kv_consumer}
