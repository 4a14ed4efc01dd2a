# vLLM 0.35: the runner moves a Mamba state to its next block before a synchronous load has brought that state.
# It fails the `content` check, and passes without `sync_load_budget_bytes`.
version: 2
fails:
  finding: content/slot-not-filled
  releases: ['0.35']
runtime: sim
subject: vllm
model: tiny-mamba
workers: {colocated: 1}
engine: {block_size: 4, blocks: 12, max_batched_tokens: 4, steps_in_flight: 1}
vllm:
  kv_transfer_config:
    colocated:
      kv_connector: OffloadingConnector
      kv_role: kv_both
      kv_connector_extra_config: {cpu_bytes_to_use: 262144, sync_load_budget_bytes: 1048576}
workload:
  concurrency: 1
  requests:
  - {prompt_token_ids: [1, 2, 3, 4, 5], max_tokens: 3}
  - {prompt_token_ids: [7, 6, 5, 4, 3], max_tokens: 3}
  - {prompt_token_ids: [1, 2, 3, 4, 5], max_tokens: 1}
faults:
- {kind: evict, when: queued, request: 2}
