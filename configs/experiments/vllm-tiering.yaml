# vLLM's OffloadingConnector, with 12 blocks in host memory above a tier of files.
# `kvrig run vllm-tiering` runs it with faults; `kvrig hunt vllm-tiering` searches.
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
      kv_connector_extra_config:
        spec_name: TieringOffloadingSpec
        cpu_bytes_to_use: 49152
        secondary_tiers: [{type: fs, n_read_threads: 2, n_write_threads: 2}]
workload:
  synthetic: {requests: 24, prefix_tokens: 24, prefixes: 4, prompt_tokens: [2, 12], output_tokens: [2, 6]}
  concurrency: 2
faults:
  - {kind: abort, when: loading, rate: 0.3}
  - {kind: transfer_fail, rate: 0.4}
search:
  vary: [groups, pool, policies, workload, faults, timing, options]
