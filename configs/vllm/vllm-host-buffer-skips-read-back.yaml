version: 2
fails:
  title: With NIXL's host buffer, prefill waits for ever to read a second turn's KV back
  severity: hang
  finding: progress/stuck-in-queue
  releases: ['0.31', '0.33', '0.34', '0.35', '0.36']
  needs: >-
    NIXL with `kv_buffer_device: cpu` on prefill, `bidirectional_kv_xfer`, and a second turn. It needs no
    fault.
  conditions: [NixlConnector, kv_buffer_device=cpu, bidirectional_kv_xfer]
  cause: >-
    Prefill promises to read the turn's KV back from decode, but takes the branch that saves to the host
    buffer instead (`nixl/pull_scheduler.py:128`). It waits for a read that nothing starts.
  lines_of: '0.36'
seed: 31
runtime: sim
subject: vllm
model: tiny-dense
groups:
- {kind: full}
engine: {block_size: 2, blocks: 5, steps_in_flight: 1, prefix_cache: false}
transfer: {lease_s: 0.5}
proxy: {like: careful}
workload:
  requests:
  - prompt_token_ids: [3, 7, 1, 5, 3, 2, 5, 1]
    max_tokens: 1
  - prompt_token_ids: [3]
    max_tokens: 1
  - prompt_token_ids: [3, 7, 1, 5, 3, 2, 5, 1, 0]
    max_tokens: 1
  concurrency: 2
cost:
  prefill_ms: [3, 0, 0]
  decode_ms: [3, 0, 0]
  latency_ms: 1
vllm:
  kv_transfer_config:
    prefill:
      kv_connector: NixlConnector
      kv_role: kv_producer
      kv_buffer_device: cpu
      kv_connector_extra_config: {bidirectional_kv_xfer: true, kv_recompute_threshold: 4}
    decode:
      kv_connector: NixlConnector
      kv_role: kv_consumer
      kv_connector_extra_config: {bidirectional_kv_xfer: true, kv_recompute_threshold: 4}
