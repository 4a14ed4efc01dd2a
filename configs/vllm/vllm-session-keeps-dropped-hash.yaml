# A block is cached under the hash of a token that its session dropped. See docs/vllm-findings.md.
version: 2
fails:
  finding: content/slot-not-filled
  releases: ['0.31']
runtime: sim
subject: vllm
model: tiny-dense
workers: {colocated: 1}
engine: {block_size: 4, blocks: 4}
workload:
  requests:
  - prompt_token_ids: [1, 2, 3, 4]
    max_tokens: 1
    pieces:
    - {end: 3}
  - prompt_token_ids: [1, 2, 3, 7, 1]
    max_tokens: 1
  concurrency: 1
cost:
  prefill_ms: [3, 0, 0]
  decode_ms: [3, 0, 0]
  latency_ms: 1
