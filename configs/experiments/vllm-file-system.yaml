# vLLM's OffloadingConnector, straight between the device and files. It needs vLLM 0.35.
# `kvrig run vllm-file-system` runs it with faults; `kvrig hunt vllm-file-system` searches.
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
      kv_connector: OffloadingConnector
      kv_role: kv_both
      kv_connector_extra_config: {spec_name: FSOffloadingSpec, gds_max_io_threads: 4}
workload:
  synthetic: {requests: 24, prefix_tokens: 24, prefixes: 4, prompt_tokens: [2, 12], output_tokens: [2, 6]}
  concurrency: 2
faults:
  - {kind: abort, when: loading, rate: 0.3}
  - {kind: transfer_fail, rate: 0.4}
search:
  vary: [groups, pool, policies, workload, faults, timing, options]
