# After a hand-off, the token that decode runs again needs a window block that it never got. See docs/vllm-findings.md.
version: 2
fails:
  finding: content/block-missing-after-load
  releases: ['0.31', '0.33', '0.34', '0.35', '0.36']
runtime: sim
subject: vllm
model: tiny-dense
groups:
- {kind: window, window: 8}
engine: {block_size: 4, blocks: 9, steps_in_flight: 1}
transfer: {lease_s: 0.5}
proxy: {like: careful}
workload:
  requests:
  - prompt_token_ids: [2, 4, 3, 1, 2, 0, 4, 5, 0, 1, 3]
    max_tokens: 1
cost:
  prefill_ms: [3, 0, 0]
  decode_ms: [3, 0, 0]
  latency_ms: 1
