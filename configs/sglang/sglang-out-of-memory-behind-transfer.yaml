# The only running request is aborted, since a request that is still loading holds the rest of the pool.
# See docs/sglang-findings.md.
version: 2
fails:
  finding: outcome/unexplained-failure-after-running
  releases: ['1.0']
runtime: sim
subject: sglang
model: tiny-dense
engine: {block_size: 2, blocks: 7}
workload:
  requests:
  - prompt_token_ids: [2, 0, 2, 3, 3, 2, 2]
    max_tokens: 7
  - prompt_token_ids: [7, 5, 6, 5, 2, 4, 7, 1, 0]
    max_tokens: 1
cost: {prefill_ms: [1, 0, 0], decode_ms: [3, 0, 0], link_gbps: 0.001}
