version: 2
fails:
  title: With Mooncake's store and a sliding window, a request preempts itself for ever
  severity: hang
  finding: progress/livelock
  releases: ['0.31', '0.33', '0.34', '0.35', '0.36']
  needs: >-
    Mooncake's store, too small to keep a prompt, and a pool that just holds one request's windows. It needs
    no fault.
  conditions: [MooncakeStoreConnector, window|private-window]
  cause: >-
    Stores pin blocks that have left the window, and the connector does not say so in
    `has_pending_block_frees` (`scheduler.py:932`). The request preempts itself, and does the same on every
    try.
  lines_of: '0.35'
runtime: sim
subject: vllm
model: tiny-dense
groups: [{kind: window, window: 4}, {kind: private_window, window: 2}, {kind: ring, window: 2}]
workers: {colocated: 1}
engine: {block_size: 2, blocks: 8, max_batched_tokens: 3, steps_in_flight: 1}
vllm:
  kv_transfer_config:
    colocated:
      kv_connector: MooncakeStoreConnector
      kv_role: kv_both
      kv_connector_extra_config: {global_segment_size: 2048}
workload:
  requests:
  - {prompt_token_ids: [1, 2, 3, 4, 5, 6, 7, 0, 2], max_tokens: 1}
  - {prompt_token_ids: [1, 6, 3, 0, 5, 2, 7, 5, 3], max_tokens: 1}
cost: {prefill_ms: [4, 0, 0], decode_ms: [1, 0, 0], latency_ms: 5, link_gbps: 0.0006}
