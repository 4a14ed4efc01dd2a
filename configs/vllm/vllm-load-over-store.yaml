# On vLLM 0.32, a NIXL load overwrites a block that the offload tier is still saving. See docs/vllm-findings.md.
version: 2
fails:
  finding: race/load-over-store
  releases: ['0.31', '0.36']
runtime: sim
subject: vllm
vllm:
  extra_config: {offload_prompt_only: false}
model: tiny-dense
groups:
- {kind: full}
engine: {block_size: 4, blocks: 7, max_seqs: 1, prefix_cache: false}
transfer: {lease_s: 0.5}
offload: {blocks: 32}
proxy: {like: careful}
workload:
  requests:
  - prompt_token_ids: [1]
    max_tokens: 9
  - prompt_token_ids: [5, 3, 1, 0, 5]
    max_tokens: 1
cost:
  prefill_ms: [3, 0, 0]
  decode_ms: [3, 0, 0]
  latency_ms: 1
