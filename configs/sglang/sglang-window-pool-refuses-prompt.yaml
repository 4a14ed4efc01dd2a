# With pages of 1, decode sizes its window pool for windows, and then needs it for whole prompts.
# See docs/sglang-findings.md.
version: 2
fails:
  finding: outcome/unexplained-failure-after-failed-load
  releases: ['1.0']
runtime: sim
subject: sglang
model: tiny-dense
groups:
- {kind: full}
- {kind: window, window: 2}
engine: {block_size: 1, blocks: 64, max_seqs: 1}
workload:
  requests:
  - prompt_token_ids: [1, 2, 3, 4, 5, 6, 7, 0, 1, 2]
    max_tokens: 1
sglang:
  env:
    decode: {SGLANG_SWA_EVICTION_INTERVAL: 1}
