# A search over a connector of your own: `kvrig hunt vllm-own-connector`. See docs/vllm.md.
version: 2
runtime: sim
subject: vllm
vllm:
  connector: cluster.subjects.vllm.example:PromptStore
  copies: cluster.subjects.vllm.example:copies
model: tiny-dense
workers: {colocated: 1}
engine: {block_size: 4}
search:
  vary: [pool, policies, workload, faults, timing]
