version: 2
fails:
  title: With blocks of one token, Offloading loads a one-token prompt for ever
  severity: hang
  finding: progress/stuck-after-load
  releases: ['0.31', '0.33', '0.34', '0.35', '0.36']
  needs: Offloading, blocks of one token, and a prompt of one. A hunt draws no such blocks.
  conditions: [OffloadingConnector, block_size=1]
  cause: >-
    After a whole prompt is loaded, its last token counts as not computed (`scheduler.py:3854`). Here that
    leaves none, which reads as a new request (`:1164`), so it is loaded again for ever.
  lines_of: '0.35'
runtime: sim
subject: vllm
model: tiny-dense
workers: {colocated: 1}
engine: {block_size: 1, blocks: 8}
vllm:
  kv_transfer_config:
    colocated:
      kv_connector: OffloadingConnector
      kv_role: kv_both
      kv_connector_extra_config: {cpu_bytes_to_use: 262144}
workload:
  requests:
  - {prompt_token_ids: [1, 2], max_tokens: 1}
  - {prompt_token_ids: [1], max_tokens: 1, at_ms: 100}
cost: {prefill_ms: [3, 0, 0], decode_ms: [3, 0, 0], latency_ms: 1}
