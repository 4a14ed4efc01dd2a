# vLLM 0.35: the runner moves a Mamba state into a preempted request's block before that block is stored.
# It fails the `content` check, and passes with one more block, since nothing is then preempted.
version: 2
fails:
  finding: content/wrong-restore
  releases: ['0.35']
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
