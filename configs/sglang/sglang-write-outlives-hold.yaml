# A limit that SGLang documents: it frees an aborted transfer's pages after 30 s. See docs/sglang-findings.md.
version: 2
fails:
  finding: race/write-outlives-hold
  releases: ['1.0']
runtime: sim
subject: sglang
model: tiny-dense
engine: {block_size: 4, blocks: 8}
workload:
  requests:
  - prompt_token_ids: [2, 0, 2, 3, 3, 2, 2, 1, 4]
    max_tokens: 2
faults:
- {kind: stall, when: prefill, request: 0, target: transfer, ms: 100000}
- {kind: abort, at_ms: 1000, request: 0}
