# A block's hash is announced only once the block is computed or scheduled: here 4, then 8, then 10 of them.
# To break it: --set 'bugs=[early-hashes-on-step]'
version: 2
runtime: sim
model: tiny-moe
capture_experts: true
workers: {colocated: 1}
engine: {max_batched_tokens: 64}
workload:
  synthetic: {requests: 1, prompt_tokens: 160, output_tokens: 21}
