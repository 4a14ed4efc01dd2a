# A search over a connector of your own: `kvrig hunt vllm-own-connector`. See docs/vllm.md.
version: 2
runtime: sim
subject: vllm
vllm:
  connector: cluster.subjects.vllm.example:PromptStore
  copies: cluster.subjects.vllm.example:copies
model: tiny-dense
workers: {colocated: 1}
engine: {block_size: 4, blocks: 24, max_batched_tokens: 32}
workload:
  synthetic: {requests: 24, prefix_tokens: 24, prefixes: 4, prompt_tokens: [2, 12], output_tokens: [2, 6]}
  concurrency: 2
search:
  vary: [pool, policies, workload, faults, timing]
