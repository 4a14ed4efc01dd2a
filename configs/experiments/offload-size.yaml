# How large must the offload tier be? 40 shared prefixes of 64 blocks compete for a pool of 512 blocks.
# Run with `kvrig sweep`.
runtime: sim
model: tiny-dense
checks: false
workers: {colocated: 1}
engine: {blocks: 512}
workload:
  synthetic: {requests: 600, prefixes: 40, prefix_tokens: 1024, prompt_tokens: 64, output_tokens: 16, rate: 2}
repeats: 3
sweep:
  offload.blocks: [0, 1024, 2048, 3072, 4096]
