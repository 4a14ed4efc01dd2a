# vLLM's ExampleConnector. It has a hit only for a whole prompt, and is right only if that takes one step.
# `kvrig run vllm-example` runs it with faults; `kvrig hunt vllm-example` searches.
version: 2
runtime: sim
subject: vllm
model: tiny-dense
workers: {colocated: 1}
engine: {block_size: 4, blocks: 24, max_batched_tokens: 128, prefix_cache: false}
transfer: {lease_s: 3}
vllm:
  kv_transfer_config:
    colocated:
      kv_connector: ExampleConnector
      kv_role: kv_both
workload:
  synthetic: {requests: 6, prompt_tokens: 14, output_tokens: [2, 6]}
  concurrency: 2
  passes: 2
faults:
  - {kind: abort, when: decode, rate: 0.3}
search:
  vary: [faults, timing]
