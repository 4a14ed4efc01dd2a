version: 2
fails:
  title: With Mamba layers, a step starts from a state that Offloading has yet to load
  severity: wrong-kv
  finding: content/slot-not-filled
  releases: ['0.35']
  fixed_in: '0.36'
  needs: Mamba layers with prefix caching, and Offloading with `sync_load_budget_bytes`. It needs no fault.
  conditions: [OffloadingConnector, mamba, sync_load_budget_bytes|synchronous]
  cause: >-
    The runner copies a request's state into its next block (`v1/worker/gpu/model_runner.py:1971`) before the
    connector's `pre_forward` (`:2177`) has loaded that state, so the step starts from what the block held
    before.
  lines_of: '0.35'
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
