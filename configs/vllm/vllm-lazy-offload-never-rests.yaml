version: 2
fails:
  title: SimpleCPUOffload with `lazy_offload` copies for ever in an idle engine
  severity: hang
  finding: progress/livelock
  releases: ['0.31', '0.33', '0.34', '0.35', '0.36']
  needs: SimpleCPUOffload with `lazy_offload`, and a tier of at most two steps' tokens.
  conditions: [SimpleCPUOffloadConnector, lazy_offload]
  cause: >-
    Two stores evict each other's copies (`v1/simple_kv_offload/manager.py:249`), so an idle engine copies for
    ever. No output is wrong.
  lines_of: '0.35'
runtime: sim
subject: vllm
model: tiny-dense
workers: {colocated: 1}
engine: {block_size: 4, blocks: 8, max_batched_tokens: 16, steps_in_flight: 1}
workload:
  requests:
  - prompt_token_ids: [1, 2, 3, 4, 5]
    max_tokens: 1
  - prompt_token_ids: [3, 6, 1, 4, 7, 2, 5, 0, 3, 6, 1, 4, 7, 2, 5, 0, 3]
    max_tokens: 1
    at_ms: 9
cost: {link_gbps: 0.0003}
vllm:
  kv_transfer_config:
    colocated:
      kv_connector: SimpleCPUOffloadConnector
      kv_role: kv_both
      kv_connector_extra_config: {cpu_bytes_to_use: 2048, lazy_offload: true}
