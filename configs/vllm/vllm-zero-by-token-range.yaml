# On vLLM 0.31, a window block before the loaded token range is zeroed under its load. See docs/vllm-findings.md.
version: 2
fails:
  finding: race/load-beside-own-zero
  releases: ['0.31']
runtime: sim
subject: vllm
vllm: {mixed_precision: true}
model: tiny-dense
groups:
- {kind: full}
- {kind: private_window, window: 8}
engine: {block_size: 4, blocks: 24, steps_in_flight: 1}
transfer: {lease_s: 0.5}
proxy: {like: careful}
workload:
  concurrency: 1
  requests:
  - prompt_token_ids: [1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1]
    max_tokens: 1
  - prompt_token_ids: [1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 2, 2, 2, 2]
    max_tokens: 1
cost:
  prefill_ms: [3, 0, 0]
  decode_ms: [3, 0, 0]
  latency_ms: 1
