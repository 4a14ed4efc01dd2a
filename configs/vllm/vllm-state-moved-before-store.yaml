version: 2
fails:
  title: With Mamba layers, Offloading stores a state in place of a preempted request's KV
  severity: wrong-kv
  finding: content/wrong-restore
  releases: ['0.35']
  fixed_in: '0.36'
  needs: Mamba layers with prefix caching, Offloading, and a preemption. It needs no fault.
  conditions: [OffloadingConnector, mamba]
  cause: >-
    The runner copies a request's state into its next block (`v1/worker/gpu/model_runner.py:1971`) before
    `pre_forward` has flushed the stores. The copy can land in a block that a preempted request has just lost,
    and the tier then keeps that state as the block's KV.
  lines_of: '0.35'
runtime: sim
subject: vllm
model: tiny-mamba
workers: {colocated: 1}
engine: {block_size: 4, blocks: 6, max_batched_tokens: 8, steps_in_flight: 1}
vllm:
  kv_transfer_config:
    colocated:
      kv_connector: OffloadingConnector
      kv_role: kv_both
      kv_connector_extra_config: {cpu_bytes_to_use: 262144}
workload:
  requests:
  - {prompt_token_ids: [7, 6, 5], max_tokens: 4}
  - {prompt_token_ids: [1, 2, 3, 4, 5, 6, 7, 0, 1], max_tokens: 1}
