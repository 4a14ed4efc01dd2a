version: 2
fails:
  title: With NIXL's host buffer, decode gets stale slots of a block that two chunks filled
  severity: wrong-kv
  finding: content/wrong-restore
  other_ids: [content/wrong-load]
  releases: ['0.31', '0.33', '0.34', '0.35', '0.36']
  needs: >-
    NIXL with `kv_buffer_device: cpu` on prefill, and a chunk of a prompt that ends inside a block. It needs
    no fault.
  conditions: [NixlConnector, kv_buffer_device=cpu]
  cause: >-
    Each step copies only its newly allocated blocks to the host buffer (`nixl/base_scheduler.py:592`). The
    next chunk fills the rest of that block, which is never copied again, so decode reads stale slots.
  lines_of: '0.36'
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
