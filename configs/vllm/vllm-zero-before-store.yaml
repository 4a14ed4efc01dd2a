# A freed block is zeroed for its next owner before the offload tier has read it. See docs/vllm-findings.md.
version: 2
fails:
  finding: race/compute-over-store
  releases: ['0.31', '0.33', '0.34', '0.35']
runtime: sim
subject: vllm
vllm: {mixed_precision: true}
model: tiny-dense
groups:
- {kind: full}
- {kind: window, window: 9}
workers: {colocated: 1}
engine: {block_size: 2, blocks: 10}
transfer: {lease_s: 0.5}
offload: {blocks: 32}
workload:
  requests:
  - prompt_token_ids: [3, 3, 2, 3]
    max_tokens: 1
    at_ms: 5
  - prompt_token_ids: [1]
    max_tokens: 3
    at_ms: 5
  - prompt_token_ids: [7, 2]
    max_tokens: 2
    at_ms: 5
cost:
  prefill_ms: [3, 0, 0]
  decode_ms: [3, 0, 0]
  latency_ms: 1
