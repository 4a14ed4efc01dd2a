# Routed experts follow the KV. The pool cannot keep the first pass, so the second comes from the offload
# tier, and each request still returns all its rows, in experts.npz.
# To break it: --set 'bugs=[experts-by-slot]'
version: 2
runtime: sim
model: tiny-moe
capture_experts: true
engine: {blocks: 24}
offload: {blocks: 256}
workload:
  synthetic: {requests: 6, prompt_tokens: 100, output_tokens: 8}
  concurrency: 1
  passes: 2
