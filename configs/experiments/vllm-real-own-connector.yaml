# Both halves of a connector from outside vLLM, named by its module path.
# `kvrig run vllm-real-own-connector` runs it with aborts and failed transfers; `kvrig hunt vllm-real-own-connector` searches.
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
      kv_connector: PinnedPromptStore
      kv_role: kv_both
      kv_connector_module_path: cluster.subjects.vllm.real.example
workload:
  synthetic: {requests: 24, prefix_tokens: 24, prefixes: 4, prompt_tokens: [2, 12], output_tokens: [2, 6]}
  concurrency: 2
faults:
  - {kind: abort, when: loading, rate: 0.2}
  - {kind: transfer_fail, rate: 0.2}
search:
  vary: [pool, policies, workload, faults, timing]
