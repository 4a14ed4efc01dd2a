# A Mamba state takes in a token that its streaming session then drops. See docs/vllm-findings.md.
version: 2
fails:
  finding: content/slot-not-filled
  releases: ['0.35', '0.36']
runtime: sim
subject: vllm
groups:
- {kind: full}
- {kind: recurrent}
workers: {colocated: 1}
engine: {block_size: 4, blocks: 10}
workload:
  requests:
  - prompt_token_ids: [1, 7, 2, 4, 6, 3, 2, 5]
    max_tokens: 1
    pieces:
    - {end: 6, finish: stop}
cost:
  prefill_ms: [3, 0, 0]
  decode_ms: [3, 0, 0]
  latency_ms: 1
