# A hunt with no fault, and with the scheduler's policies left alone: `make hunt-vllm`.
version: 2
runtime: sim
subject: vllm
model: tiny-dense
search:
  vary: [layout, groups, pool, workload, timing, proxy]
