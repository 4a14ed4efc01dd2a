# Another name for `vllm`, the general search.
version: 2
runtime: sim
subject: vllm
model: tiny-dense
search:
  vary: [layout, groups, pool, policies, workload, faults, timing, proxy]
