# The general search, on the installed vLLM's whole engine: `kvrig hunt vllm`. It draws the connectors too.
version: 2
runtime: sim
subject: vllm
model: tiny-dense
search:
  vary: [layout, groups, pool, policies, workload, faults, timing, proxy]
