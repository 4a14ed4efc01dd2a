# vLLM's SimpleCPUOffloadConnector, with room for 64 blocks in host memory.
# `kvrig run vllm-simple-offload` runs it with aborts and failed transfers; `kvrig hunt vllm-simple-offload` searches.
version: 2
runtime: sim
subject: vllm
model: tiny-dense
workers: {colocated: 1}
engine: {block_size: 4, blocks: 24, max_batched_tokens: 32}
transfer: {lease_s: 3}
vllm:
  kv_transfer_config:
    colocated:
      kv_connector: SimpleCPUOffloadConnector
      kv_role: kv_both
      kv_connector_extra_config: {cpu_bytes_to_use: 32768}
workload:
  synthetic: {requests: 24, prefix_tokens: 24, prefixes: 4, prompt_tokens: [2, 12], output_tokens: [2, 6]}
  concurrency: 2
faults:
  - {kind: abort, when: loading, rate: 0.2}
  - {kind: transfer_fail, rate: 0.2}
search:
  vary: [groups, pool, policies, workload, faults, timing, options]
