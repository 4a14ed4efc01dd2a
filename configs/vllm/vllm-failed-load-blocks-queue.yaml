# A request whose load failed waits for blocks that the request behind it holds. See docs/vllm-findings.md.
version: 2
fails:
  finding: progress/stuck-after-failed-load-and-after-load
  releases: ['0.31', '0.33', '0.34', '0.35', '0.36']
runtime: sim
subject: vllm
model: tiny-dense
groups:
- {kind: full}
- {kind: window, window: 2}
engine: {block_size: 4, blocks: 9, max_batched_tokens: 5}
transfer: {lease_s: 0.5}
proxy: {like: careful}
workload:
  requests:
  - prompt_token_ids: [7, 1, 1, 7, 4, 1, 4, 4, 1, 1, 5, 4, 3]
    max_tokens: 1
  - prompt_token_ids: [7]
    max_tokens: 1
faults:
- {kind: transfer_fail, when: loading, request: 0}
cost:
  prefill_ms: [3, 0, 0]
  decode_ms: [3, 0, 0]
  latency_ms: 1
