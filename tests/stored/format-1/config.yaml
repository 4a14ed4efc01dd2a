version: 1
seed: 3
runtime: sim
model: tiny-moe
capture_experts: true
workers: {prefill: 1, decode: 1}
engine: {block_size: 4, blocks: 64, max_batched_tokens: 8, draft_tokens: 1}
transfer: {mode: pull, on_failure: recompute, lease_s: 5}
offload: {blocks: 16}
workload:
  synthetic: {requests: 3, prompt_tokens: [9, 14], output_tokens: 3, prefix_tokens: 8}
  concurrency: 2
faults:
  - {kind: abort, when: loading, request: 1}
slo: {ttft_ms: 400, tpot_ms: 40}
