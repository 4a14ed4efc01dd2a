# With pages of 1, decode never admits a request that is longer than its window pool. See docs/sglang-findings.md.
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
engine: {block_size: 1, blocks: 144, max_seqs: 1}
workload:
  requests:
  - prompt_token_ids: [1, 2, 3, 4]
    max_tokens: 10
sglang:
  env:
    decode: {SGLANG_SWA_EVICTION_INTERVAL: 1, SGLANG_OPT_RELEASE_PREFILL_SWA: true}
