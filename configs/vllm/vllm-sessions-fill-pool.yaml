# Two streaming sessions each wait for a block that the other holds. See docs/vllm-findings.md.
version: 2
fails:
  finding: progress/stuck-after-running
  releases: ['0.31', '0.33', '0.34', '0.35', '0.36']
runtime: sim
subject: vllm
model: tiny-dense
workers: {colocated: 1}
engine: {block_size: 4, blocks: 2}
workload:
  requests:
  - prompt_token_ids: [1, 1, 1, 1, 1]
    max_tokens: 1
    pieces:
    - {end: 4}
  - prompt_token_ids: [2, 2, 2, 2, 2]
    max_tokens: 1
    pieces:
    - {end: 4}
cost:
  prefill_ms: [3, 0, 0]
  decode_ms: [3, 0, 0]
  latency_ms: 1
