# A reset that preempts a running request kills an engine that returns routed experts. See docs/vllm-findings.md.
version: 2
fails:
  finding: crash/AssertionError-in-worker.begin_step
  releases: ['0.33', '0.34', '0.35', '0.36']
runtime: sim
subject: vllm
model: tiny-moe
groups:
- {kind: full}
capture_experts: true
workers: {colocated: 1}
engine: {block_size: 4, blocks: 4}
offload: {blocks: 16}
workload:
  requests:
  - prompt_token_ids: [3]
    max_tokens: 2
faults:
- {kind: reset, when: prefill, request: 0}
cost:
  prefill_ms: [3, 0, 0]
  decode_ms: [3, 0, 0]
  latency_ms: 1
