# One prefill and one decode worker on a built-in model with all four group kinds, under faults.
version: 2
model: tiny-hybrid
workers: {prefill: 1, decode: 1}
engine: {blocks: 256, max_batched_tokens: 64}
workload:
  synthetic: {requests: 24, prompt_tokens: [70, 170], output_tokens: 12, prefix_tokens: 64, prefixes: 3}
  concurrency: 8
  passes: 2
faults:
  - {kind: abort, when: loading, request: 3}
  - {kind: abort, when: decode, request: 7}
  - {kind: error, when: prefill, request: 11}
  - {kind: transfer_fail, when: loading, request: 5}
  - {kind: transfer_fail, when: handoff, request: 14}
  - {kind: duplicate, when: decode, request: 17}
