# A hybrid model whose prefix-cache hits may end inside a block, with offloading.
# `kvrig run vllm-partial-hits` runs it with aborts; `kvrig hunt vllm-partial-hits` searches.
version: 2
runtime: sim
subject: vllm
model: tiny-linear
workers: {colocated: 1}
engine: {block_size: 4, blocks: 32, max_batched_tokens: 32}
vllm:
  args:
    all: --prefix-match-unit 2
  kv_transfer_config:
    colocated:
      kv_connector: OffloadingConnector
      kv_role: kv_both
      kv_connector_extra_config: {cpu_bytes_to_use: 524288}
workload:
  synthetic: {requests: 24, prefix_tokens: 22, prefixes: 4, prompt_tokens: [1, 12], output_tokens: [2, 6]}
  concurrency: 2
faults:
  - {kind: abort, when: decode, rate: 0.2}
search:
  vary: [pool, policies, workload, faults, timing]
