# An aborted attempt releases its hand-off. A retry with the same one then reads the next request's KV.
# See docs/vllm-findings.md.
version: 2
fails:
  finding: content/loaded-after-lease-ended
  releases: ['0.31', '0.33', '0.34', '0.35', '0.36']
runtime: sim
subject: vllm
model: tiny-dense
engine: {block_size: 4, blocks: 2, steps_in_flight: 1}
transfer: {lease_s: 0.5}
proxy: {like: careful}
workload:
  requests:
  - prompt_token_ids: [1, 1]  # so that the two workers have shaken hands
    max_tokens: 1
  - prompt_token_ids: [4, 2, 0, 5, 1, 1]
    max_tokens: 1
    at_ms: 200
  - prompt_token_ids: [7, 3, 5, 4, 6, 2]
    max_tokens: 1
    at_ms: 200
faults:
- {kind: retry, when: handoff, request: 1}
cost:
  prefill_ms: [3, 0, 0]
  decode_ms: [3, 0, 0]
  latency_ms: 5
vllm:
  kv_transfer_config:
    prefill: {kv_connector: NixlConnector, kv_role: kv_producer}
    decode: {kv_connector: NixlConnector, kv_role: kv_consumer}
