# With NIXL's host buffer, a block that two chunks of a prompt fill is saved only after the first. See docs/vllm-findings.md.
version: 2
fails:
  finding: content/wrong-restore
  releases: ['0.31', '0.33', '0.34', '0.35', '0.36']
seed: 31
runtime: sim
subject: vllm
groups:
- {kind: full}
engine: {block_size: 3, blocks: 5, max_batched_tokens: 4, steps_in_flight: 1}
transfer: {lease_s: 0.5}
proxy: {like: careful}
workload:
  requests:
  - prompt_token_ids: [4, 1, 4, 2, 6, 2]
    max_tokens: 1
cost:
  prefill_ms: [3, 0, 0]
  decode_ms: [3, 0, 0]
  latency_ms: 1
vllm:
  kv_transfer_config:
    prefill: {kv_connector: NixlConnector, kv_role: kv_producer, kv_buffer_device: cpu}
    decode: {kv_connector: NixlConnector, kv_role: kv_consumer}
